// What the vjp keeps of each row, beside what attention_pack.wgsl does. It lies in `scratch` as
// [tile, quad, row] too.
//
// The vjp sees a packed call as a batch of one. So a row has a *span* of keys, counted through all
// the sequences, which its lengths, its window and its key range leave in sight.

#param first_extra: u32

const TOTALS_QUAD = 0u;  // (base, sum, delta). A weight is exp(score - base) / sum.
const SPAN_QUAD = 1u;  // (start, stop, whether the lse is coarse, whether the row has a gradient)
const PLACE_QUAD = 2u;  // (its sequence, its query there, where that sequence's keys start)
const D_OUT_QUADS = 3u;

fn extra_at(task: Task, quad: u32, row: u32) -> u32 {
    return p.first_extra + (task.tile * (D_OUT_QUADS + quads_in(p.value_dim)) + quad) * ROWS + row;
}
