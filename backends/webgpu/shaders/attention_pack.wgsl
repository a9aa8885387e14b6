// Lays q out for the flash kernel, which reads it again for every tile of keys. Behind each row's q
// go the row's options, so that the kernels need no bindings for those.
#include attention_rows
#include mix

#param count: u32
#param has_ranges: u32
#param has_owners: u32  // whether `ranges` also has each token's sequence and query, as in the vjp
#param block_queries: u32
#param first_sequence: u32  // These three place this dispatch's piece within the whole call.
#param first_head: u32  // a query head
#param whole_group: u32  // how many query heads a KV head has
#loose q
#loose slopes
#integers ranges  // the fifth axis is (start, stop)
#loose block_mask  // [B, Hkv, G, query blocks, key blocks]
#table counters  // dropout's, for the first row and the first key

fn query_words(index: vec4<u32>, quad: u32) -> vec4<u32> {
    var values = vec4(0.0);
    for (var c = 0u; c < min(4u, p.head_dim - 4u * quad); c++) {
        values[c] = q_load(q_at(index, 4u * quad + c));
    }
    return bitcast<vec4<u32>>(values);
}

fn score_words(index: vec4<u32>, in_sequence: vec4<u32>, query: u32) -> vec4<u32> {
    var range = vec2(0, 0x7fffffff);
    if (p.has_ranges != 0u) { range = vec2(ranges[ranges_at(index, 0u)], ranges[ranges_at(index, 1u)]); }
    return vec4(bitcast<u32>(slopes_or(0.0, slopes_at(in_sequence, 0u))), vec2<u32>(range), query);
}

fn dropout_words(index: vec4<u32>, query: u32) -> vec4<u32> {
    let counter = bitcast<u32>(counters[0]) + (p.first_sequence + index.x) * 0x9e3779b9u + query;
    let head = p.first_head + index.y * p.whole_group + index.z;
    return vec4(mixed(mixed(counter) + head), bitcast<u32>(counters[1]), p.first_sequence + index.x, head);
}

fn block_words(index: vec4<u32>, query: u32, first_block: u32) -> vec4<u32> {
    let line = vec4(index.xyz, query / p.block_queries);
    var words = vec4(0u);
    for (var n = 0u; n < min(BLOCKS_A_QUAD, p.key_blocks - first_block); n++) {
        words[n / 32u] |= u32(block_mask_flag(block_mask_at(line, first_block + n))) << (n % 32u);
    }
    return words;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let quad = n % p.row_quads;
    let row = n / p.row_quads % ROWS;
    let task = tile_at(n / p.row_quads / ROWS);
    let index = index_of_row(task, row);
    var in_sequence = index;
    var query = u32(task.first_query + i32(index.w));
    if (p.has_owners != 0u) {
        in_sequence.x = u32(ranges[ranges_at(index, 2u)]);
        query = u32(ranges[ranges_at(index, 3u)]);
    }
    let head_quads = quads_in(p.head_dim);
    var words = vec4(0u);
    if (quad < head_quads) {
        words = query_words(index, quad);
    } else if (quad == head_quads + SCORE_QUAD) {
        words = score_words(index, in_sequence, query);
    } else if (quad == head_quads + DROPOUT_QUAD) {
        words = dropout_words(in_sequence, query);
    } else {
        words = block_words(index, query, (quad - head_quads - BLOCK_QUADS) * BLOCKS_A_QUAD);
    }
    scratch_words[packed_at(task, quad, row)] = words;
}
