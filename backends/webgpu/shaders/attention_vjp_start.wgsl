// Fills in attention_vjp_rows.wgsl, with a thread for each row.
#include attention_rows
#include attention_vjp_rows

#param count: u32
#loose out
#loose d_out
#loose lse
#loose d_lse
#loose sinks
#integers ranges  // the fifth axis has the columns of `spans_of` in attention/vjp.py

const COARSE_LSE = 0x43800000u;  // The bits of that in calls.py.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let task = tile_at(n / ROWS);
    let row = n % ROWS;
    let index = index_of_row(task, row);

    var deltas = vec4(0.0);
    var is_finite = true;
    for (var quad = 0u; quad < quads_in(p.value_dim); quad++) {
        var given = vec4(0.0);
        var outs = vec4(0.0);
        #unroll c < 4 {
            if (4u * quad + c < p.value_dim) {
                given[c] = d_out_load(d_out_at(index, 4u * quad + c));
                outs[c] = out_load(out_at(index, 4u * quad + c));
            }
        }
        deltas = fma(given, outs, deltas);
        is_finite &= all(are_finite(given));
        scratch_store(extra_at(task, D_OUT_QUADS + quad, row), given);
    }
    let delta = (deltas.x + deltas.y) + (deltas.z + deltas.w) - d_lse_or(0.0, d_lse_at(index, 0u));

    var line = array<u32, 6>();
    #unroll c < 6 {
        line[c] = u32(ranges[ranges_at(index, c)]);
    }
    var base = lse_load(lse_at(index, 0u));
    var sum = 1.0;
    let is_live = row < task.rows && line[5] != 0u && !is_minus_infinity(base);
    let is_coarse = size_bits(base) >= COARSE_LSE && size_bits(base) < INFINITY;
    if (is_coarse) {  // The pass that normalises goes on from the sink.
        let sink = sinks_or(minus_infinity(), sinks_at(index, 0u));
        base = max(sink, LOWEST);
        sum = weight_of(sink, base);
    }
    // The products take only d_out's finite entries. Any other spoils the keys that the row sees.
    if (!is_finite) { sum = from_bits(NAN); }
    let span = select(vec2(0u), vec2(line[0], line[1]), is_live);
    scratch_store(extra_at(task, TOTALS_QUAD, row), vec4(base, sum, delta, 0.0));
    scratch_words[extra_at(task, SPAN_QUAD, row)] = vec4(span, u32(is_coarse), u32(is_live));
    scratch_words[extra_at(task, PLACE_QUAD, row)] = vec4(line[2], line[3], line[4], 0u);
}
