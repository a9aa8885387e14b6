// Merges a row's splits and its sink into the output and lse.
// A thread makes one quad of a row, and goes on to the tile's row `rows_at_once` further on.
#include attention_rows
#include math

#param count: u32
#param rows_at_once: u32
#param with_max: u32  // whether each row's largest score follows its lse
#loose sinks
#table sequences
#output out
#if LSE
#output lse
#end

fn finish(task: Task, row: u32, quad: u32) {
    let quads = quads_in(p.value_dim);
    let index = index_of_row(task, row);
    let first = partial_at(task, row);

    let sink = sinks_or(minus_infinity(), sinks_at(index, 0u));
    var largest = LOWEST;
    var has_keys = false;
    for (var split = 0u; split < task.splits; split++) {
        let state = scratch_load(first + split * (quads + 1u) + quads);
        largest = max(largest, state.x);
        has_keys |= size_bits(state.y) != 0u;
    }
    let row_max = max(sink, largest);
    var row_sum = weight_of(sink, row_max);
    var sum = vec4(0.0);
    for (var split = 0u; split < task.splits; split++) {
        let at = first + split * (quads + 1u);
        let state = scratch_load(at + quads);
        let factor = weight_of(state.x, row_max);
        row_sum += state.y * factor;
        sum += scratch_load(at + quad) * factor;
    }

    let query_count = sequences[sequences_at(vec4(task.sequence, 0u, 0u, 0u), 0u) + QUERY_COUNT];
    let is_empty = size_bits(row_sum) == 0u || task.first_query + i32(index.w) >= query_count;
    let values = select(sum / row_sum, vec4(0.0), is_empty);
    out_store_quad(out_at(index, 4u * quad), p.out_last_stride, p.value_dim - 4u * quad, values);
    #if LSE
    if (quad == 0u) {
        lse_store(lse_at(index, 0u), select(row_max + log_of(row_sum), minus_infinity(), is_empty));
        largest = select(minus_infinity(), nan_or(row_sum, largest), has_keys && !is_empty);
        if (p.with_max != 0u) { lse_store(lse_at(index, 1u), largest); }
    }
    #end
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let quads = max(quads_in(p.value_dim), 1u);
    let task = tile_at(n / quads / p.rows_at_once);
    for (var row = n / quads % p.rows_at_once; row < task.rows; row += p.rows_at_once) {
        finish(task, row, n % quads);
    }
}
