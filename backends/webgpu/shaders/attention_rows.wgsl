// What all the attention shaders share.
//
// A *row* is one query of one head. The G query heads that read a KV head are its rows together,
// in the order (query, head), so K and V are read once for all of them. A *tile* is up to ROWS rows
// of one sequence, and its keys may be split between several workgroups, each with its own *task*.
//
// Query-like operands are [B, Hkv, G, L, *]. In a packed call every sequence sees all the tokens
// along L, and a line of the schedule says which of them are a task's.
//
// WebGPU promises a shader only eight storage buffers, so two bindings have two uses each. `scratch`
// holds the partial results and then the packed rows. `lines_or_mask` is a packed call's schedule,
// or a padded call's mask, bool or float.

#param tasks: vec4<u32>  // B, Hkv, splits and tiles; or, if packed, lines, Hkv, 1 and 1
#param is_packed: u32
#param group_heads: u32
#param queries: u32
#param run_rows: u32  // No tile spans two runs of this many rows.
#param first_query: u32  // of the whole call, where this dispatch has only a piece of it
#param head_dim: u32
#param value_dim: u32
#param first_packed: u32  // where the packed rows start in `scratch`
#param row_quads: u32  // in each of those
#param key_blocks: u32  // of the block mask
#loose lines_or_mask
#scratch scratch

// The columns of a sequence in the table `sequences`, which attention/sequences.py makes.
const QUERY_COUNT = 0u;
const KEY_COUNT = 1u;
const LEAST_DISTANCE = 2u;
const GREATEST_DISTANCE = 3u;
const NEAR_OFFSET = 4u;
const FAR_OFFSET = 5u;
const FIRST_SLOT = 6u;  // within its first page, or among packed keys
const PAGES = 7u;

// The quads that follow q in a packed row, where the call has options.
const SCORE_QUAD = 0u;  // (slope, the range's start, its stop, the query)
const DROPOUT_QUAD = 1u;  // (the row's word, the first key's counter, the sequence, the head)
const BLOCK_QUADS = 2u;  // From here on, a bit for each block of keys.
const BLOCKS_A_QUAD = 128u;

fn quads_in(size: u32) -> u32 { return (size + 3u) / 4u; }

struct Task {
    sequence: u32,
    head: u32,
    first_query: i32,  // which of the sequence's queries lies at 0 along L; it may be negative
    first_row: u32,  // counted from there
    rows: u32,
    first_key: u32,
    key_stop: u32,
    splits: u32,  // of its tile
    split: u32,
    first_partial: u32,  // its tile's place among the partial results
    tile: u32,  // and among the packed tiles
}

fn line_field(at: u32, column: u32) -> u32 { return lines_or_mask_words[at + column]; }

// `index` is within `p.tasks`.
fn task_at(index: vec4<u32>) -> Task {
    let head = index.y;
    if (p.is_packed == 0u) {
        let row_count = p.group_heads * p.queries;
        let tiles_a_run = (p.run_rows + ROWS - 1u) / ROWS;
        let within = index.w % tiles_a_run * ROWS;
        let first_row = index.w / tiles_a_run * p.run_rows + within;
        let n = index.x * p.tasks.y + head;
        return Task(
            index.x, head, i32(p.first_query), first_row, min(ROWS, p.run_rows - within),
            0u, 0x7fffffffu, p.tasks.z, index.z,
            (n * row_count + first_row) * p.tasks.z, n * p.tasks.w + index.w,
        );
    }
    // A line has the fields of a task, for a call with one KV head.
    let at = lines_or_mask_at(vec4(index.x, 0u, 0u, 0u), 0u);
    let rows = line_field(at, 3u);
    let splits = line_field(at, 6u);
    return Task(
        line_field(at, 0u), head, bitcast<i32>(line_field(at, 1u)), line_field(at, 2u), rows,
        line_field(at, 4u), line_field(at, 5u), splits, line_field(at, 7u),
        line_field(at, 8u) * p.tasks.y + head * rows * splits,
        line_field(at, 9u) * p.tasks.y + head,
    );
}

// The first split of tile `n`.
fn tile_at(n: u32) -> Task { return task_at(unravel(n, vec4(p.tasks.xy, 1u, p.tasks.w))); }

// (sequence, KV head, head within the group, place along L). A row past the last stands in for it.
fn index_of_row(task: Task, row: u32) -> vec4<u32> {
    let n = task.first_row + min(row, task.rows - 1u);
    return vec4(task.sequence, task.head, n % p.group_heads, n / p.group_heads);
}

// Each split leaves a softmax over its keys in `scratch`: the quads of the weighted sum of V, and
// then (row_max, row_sum). Their lse would be too coarse under a huge bias.
fn partial_at(task: Task, row: u32) -> u32 {
    return (task.first_partial + row * task.splits + task.split) * (quads_in(p.value_dim) + 1u);
}

// Packed rows lie as [tile, quad, row], and start with q in float32.
fn packed_at(task: Task, quad: u32, row: u32) -> u32 {
    return p.first_packed + (task.tile * p.row_quads + quad) * ROWS + row;
}

// exp(score - row_max). A hidden key scores minus infinity, and a maximum is at least LOWEST.
fn weights_of(scores: vec4<f32>, row_maxes: vec4<f32>) -> vec4<f32> {
    let shifted = scores - row_maxes;
    let sizes = bitcast<vec4<u32>>(shifted) & vec4(~SIGN);
    let weights = select(exp(max(shifted, vec4(-100.0))), vec4(0.0), sizes >= vec4(0x42c80000u));
    return select(weights, shifted, sizes > vec4(INFINITY));
}

fn weight_of(score: f32, row_max: f32) -> f32 { return weights_of(vec4(score), vec4(row_max)).x; }
