// What all the attention shaders share.
//
// A *row* is one query of one head. The G query heads that read a KV head are its rows together,
// in the order (query, head), so K and V are read once for all of them. A *task* is ROWS rows, and
// its keys may be split between several workgroups. Query-like operands are [B, Hkv, G, L, *].

#param tasks: vec4<u32>  // B, Hkv, splits, and blocks of rows
#param group_heads: u32
#param queries: u32
#param first_query: u32  // of the whole call, where this dispatch has only a piece of it
#param head_dim: u32
#param value_dim: u32

// The columns of a batch row in the table `sequences`. See `_sequences` in attention.py.
const QUERY_COUNT = 0u;
const KEY_COUNT = 1u;
const LEAST_STEP = 2u;
const GREATEST_STEP = 3u;
const NEAR_OFFSET = 4u;
const FAR_OFFSET = 5u;
const PAGE_START = 6u;
const PAGES = 7u;

fn quads_in(size: u32) -> u32 { return (size + 3u) / 4u; }
fn row_count() -> u32 { return p.group_heads * p.queries; }

// (b, KV head, head within the group, query). A row past the last stands in for the last.
fn index_of_row(task: vec4<u32>, row: u32) -> vec4<u32> {
    let n = min(task.w * ROWS + row, row_count() - 1u);
    return vec4(task.xy, n % p.group_heads, n / p.group_heads);
}

// Each split leaves a softmax over its keys in `partials`: the quads of the weighted sum of V, and
// then (row_max, row_sum). Their lse would be too coarse under a huge bias.
fn partial_at(task: vec4<u32>, row: u32) -> u32 {
    let n = (task.x * p.tasks.y + task.y) * row_count() + task.w * ROWS + row;
    return (n * p.tasks.z + task.z) * (quads_in(p.value_dim) + 1u);
}

// The flash kernel's q is in float32, as [task, quad, row].
fn q_quad_at(task: vec4<u32>, quad: u32, row: u32) -> u32 {
    let n = (task.x * p.tasks.y + task.y) * p.tasks.w + task.w;
    return (n * quads_in(p.head_dim) + quad) * ROWS + row;
}

// exp(score - row_max). A hidden key scores minus infinity, and a maximum is at least LOWEST.
fn weights_of(scores: vec4<f32>, row_maxes: vec4<f32>) -> vec4<f32> {
    let shifted = scores - row_maxes;
    let sizes = bitcast<vec4<u32>>(shifted) & vec4(~SIGN);
    let weights = select(exp(max(shifted, vec4(-100.0))), vec4(0.0), sizes >= vec4(0x42c80000u));
    return select(weights, shifted, sizes > vec4(INFINITY));
}

fn weight_of(score: f32, row_max: f32) -> f32 { return weights_of(vec4(score), vec4(row_max)).x; }
