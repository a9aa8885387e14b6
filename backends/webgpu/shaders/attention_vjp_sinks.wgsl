// Each row's part of its sink's gradient.
#include attention_rows
#include attention_vjp_rows

#param count: u32
#loose sinks
#output d_sinks

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let task = tile_at(n / ROWS);
    let row = n % ROWS;
    if (row >= task.rows) { return; }
    let index = index_of_row(task, row);
    let totals = scratch_load(extra_at(task, TOTALS_QUAD, row));
    let part = -weight_of(sinks_load(sinks_at(index, 0u)), totals.x) / totals.y * totals.z;
    let is_live = scratch_words[extra_at(task, SPAN_QUAD, row)].w != 0u;
    d_sinks_store(d_sinks_at(index, 0u), select(0.0, part, is_live));
}
