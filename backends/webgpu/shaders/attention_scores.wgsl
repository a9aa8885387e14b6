// What a key scores, whether its weight is dropped, and which keys can be skipped.
//
// With OPTIONS, the rarer options are there too, and each is turned on at run time.
#include math
#include mix

#param scale: f32
#param softcap: f32  // or 0
#param first_column: u32  // the key at which the bound part of a mask or a bias starts
#param is_sparse: u32  // whether there are key ranges, a block mask or a mask mod
#param block_keys: u32  // or 0
#param drop_threshold: u32  // or 0
#param kept_scale: f32
#if OPTIONS
#loose bias
#end
#if MODDED
#include attention_mods
#end

// All but `index` comes from attention_pack.wgsl, and only with OPTIONS.
struct Row {
    index: vec4<u32>,
    slope: f32,
    start: u32,
    stop: u32,
    dropout_word: u32,
    key_counter: u32,
    blocks_at: u32,
    place: vec3<u32>,  // its sequence, query head and query, in the whole call
    positions_at: u32,
    first_slot: u32,  // In the vjp, keys count through all the packed sequences.
}

fn row_of(task: Task, row: u32) -> Row {
    var result = Row();
    #if OPTIONS
    let first = quads_in(p.head_dim);
    let words = scratch_words[packed_at(task, first + SCORE_QUAD, row)];
    let dropout = scratch_words[packed_at(task, first + DROPOUT_QUAD, row)];
    result = Row(
        vec4(0u), bitcast<f32>(words.x), words.y, words.z,
        dropout.x, dropout.y, packed_at(task, first + BLOCK_QUADS, row),
        vec3(dropout.zw, words.w), sequences_at(vec4(task.sequence, 0u, 0u, 0u), 0u) + p.positions, 0u,
    );
    #end
    result.index = index_of_row(task, row);
    return result;
}

// A row's block mask from `block` to the end of its word, lowest bit first.
fn blocks_from(row: Row, block: u32) -> u32 {
    return scratch_words[row.blocks_at + block / BLOCKS_A_QUAD * ROWS][block / 32u % 4u] >> (block % 32u);
}

// What the mods are given.
fn unmodded_score(sequence: Sequence, row: Row, key: u32, is_held: bool, product: f32) -> f32 {
    var distance = i32(key) - sequence.first_query - i32(row.index.w);
    var is_visible = is_held;
    #if OPTIONS
    if (!is_held) { return minus_infinity(); }
    var score = product * p.scale;
    if (p.positions != 0u) { distance += sequences[sequence.at + p.positions + key] - i32(key); }
    if (p.softcap != 0.0) { score = p.softcap * tanh_of(score / p.softcap); }
    if (size_bits(row.slope) != 0u) {
        let near = f32(distance - sequences[sequence.at + NEAR_OFFSET]);
        score -= row.slope * abs(near - bitcast<f32>(sequences[sequence.at + FAR_OFFSET]));
    }
    let column = key - p.first_column;
    let mask_at = lines_or_mask_at(row.index, column);
    let has_bool_mask = p.lines_or_mask_dtype == BOOL;
    if (has_bias()) {
        var bias = bias_load(bias_at(row.index, column));
        if (!has_bool_mask) { bias += lines_or_mask_or(0.0, mask_at); }
        score = rounded(score + bias);
        is_visible = !is_minus_infinity(bias);
    }
    if (has_bool_mask) { is_visible &= lines_or_mask_flag(mask_at); }
    if (p.block_keys != 0u) { is_visible &= (blocks_from(row, key / p.block_keys) & 1u) != 0u; }
    is_visible &= key >= row.start && key < row.stop;
    #else
    let score = product * p.scale;
    #end
    is_visible &= distance >= sequence.least_distance && distance <= sequence.greatest_distance;
    return select(minus_infinity(), score, is_visible);
}

// From q.k to the score, or to minus infinity for a hidden key.
fn score_of(sequence: Sequence, row: Row, key: u32, is_held: bool, product: f32) -> f32 {
    let score = unmodded_score(sequence, row, key, is_held, product);
    #if MODDED
    if (is_minus_infinity(score)) { return score; }
    let pair = mod_pair(row, key);
    return select(minus_infinity(), mod_score(pair, score), mod_shows(pair));
    #else
    return score;
    #end
}

// A hidden key weighs minus zero, which tells it from a visible one whose weight is too small to
// hold. Only the visible one may pass an infinity or a NaN in its V on.
fn marked(weights: vec4<f32>, scores: vec4<f32>) -> vec4<f32> {
    let is_hidden = bitcast<vec4<u32>>(scores) == vec4(SIGN | INFINITY);
    return bitcast<vec4<f32>>(select(bitcast<vec4<u32>>(weights), vec4(SIGN | p.zero), is_hidden));
}

// sum + weight * values, for a marked weight and values that need not be finite.
fn add_if_visible(sum: vec4<f32>, weight: f32, values: vec4<f32>) -> vec4<f32> {
    return select(fma(vec4(weight), values, sum), sum, bitcast<u32>(weight) == SIGN);
}

// What multiplies a weight after the row's sum has taken it.
fn dropout_factor(row: Row, key: u32) -> f32 {
    return select(0.0, p.kept_scale, stays(row.dropout_word, mixed(row.key_counter + key), p.drop_threshold));
}

var<workgroup> nearest_so_far: atomic<u32>;
var<workgroup> nearest: u32;
var<private> own_nearest = 0u;  // Kept, so that a long hidden stretch is searched once.

// The first key from `start` on that a row's range, block mask and mask mod let it see, or else `stop`.
fn first_visible(row: Row, start: u32, stop: u32) -> u32 {
    let end = min(stop, row.stop);
    var key = max(start, row.start);
    while (OPTIONS && key < end) {
        var next = key;
        if (p.block_keys != 0u) {
            let block = key / p.block_keys;
            let ahead = blocks_from(row, block);
            let hidden = select(firstTrailingBit(ahead), 32u - block % 32u, ahead == 0u);
            next = max(key, min(block + hidden, p.key_blocks) * p.block_keys);
        }
        #if MODDED
        if (next == key && !mod_shows(mod_pair(row, key - row.first_slot))) { next++; }
        #end
        if (next == key) { break; }
        key = next;
    }
    return select(stop, key, key < end);
}

// The least of `stop` and all the threads' `own_nearest`. Every thread must call this.
fn nearest_of_all(stop: u32) -> u32 {
    if (thread_index == 0u) { atomicStore(&nearest_so_far, stop); }
    workgroupBarrier();
    atomicMin(&nearest_so_far, own_nearest);
    workgroupBarrier();
    if (thread_index == 0u) { nearest = atomicLoad(&nearest_so_far); }
    return workgroupUniformLoad(&nearest);
}

// Where the next tile of keys starts: past those from `start` on that are hidden from all the rows.
// Every thread must call this, and between them they must give every row.
fn next_tile(sequence: Sequence, row: Row, start: u32) -> u32 {
    #if OPTIONS
    if (p.is_sparse != 0u && start < sequence.stop) {
        if (own_nearest <= start) { own_nearest = first_visible(row, start, sequence.stop); }
        let key = nearest_of_all(sequence.stop);
        return select(key, key - key % p.alignment, key < sequence.stop);
    }
    #end
    return start;
}
