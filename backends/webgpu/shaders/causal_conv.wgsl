// The causal convolution. A sequence's places are the rows of its state and then its tokens. Thread
// i of a channel gives token i's output, and row i of the last state. Arrays are [., ., B, T, C].
#include math

#param shape: vec4<u32>  // 1, sequences, the most tokens or rows, C
#param first: u32
#param stop: u32
#param rows: u32  // of a state
#param has_silu: u32
#loose x
#loose weight
#loose bias
#table sequences
#output last
#output out
#if IN_PLACE
// A plane's rows, rounded to the dtype of x.
fn given(at: vec4<u32>, channel: u32) -> f32 {
    let i = last_at(at, channel);
    return bitcast<f32>(widen_$dtype(narrow_$dtype(widen_$plane_dtype(plane_word(i), i)), 0u));
}
#else
#loose state
fn given(at: vec4<u32>, channel: u32) -> f32 { return state_load(state_at(at, channel)); }
#end
#if HALF_PLANE
fn plane_word(i: u32) -> u32 { return atomicLoad(&last_words[i / 2u]); }
#else
fn plane_word(i: u32) -> u32 { return last_words[i]; }
#end

fn at_place(row: u32, place: u32, channel: u32) -> f32 {
    if (place >= p.rows) {
        let token = u32(sequences[row + 1u]) + place - p.rows;
        return x_load(x_at(vec4(0u, 0u, u32(sequences[row]), token), channel));
    }
    if (sequences[row + 3u] < 0) { return 0.0; }
    return given(vec4(0u, 0u, u32(sequences[row + 3u]), place), channel);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = p.first + group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.stop) { return; }
    let i = unravel(n, p.shape);
    let row = sequences_at(vec4(i.y, 0u, 0u, 0u), 0u);
    let length = u32(sequences[row + 2u]);
    let slot = sequences[row + 4u];
    if (i.z < p.rows && slot >= 0) {
        last_store(last_at(vec4(0u, 0u, u32(slot), i.z), i.w), at_place(row, length + i.z, i.w));
    }
    if (i.z >= length) { return; }
    var sum = bias_or(0.0, bias_at(vec4(0u), i.w));
    for (var tap = 0u; tap <= p.rows; tap++) {
        sum += at_place(row, i.z + tap, i.w) * weight_load(weight_at(vec4(0u, 0u, 0u, i.w), tap));
    }
    if (p.has_silu != 0u) {
        let small = exp_of(-abs(sum));
        sum *= select(1.0, small, sum < 0.0) / (small + 1.0);
    }
    let token = u32(sequences[row + 1u]) + i.z;
    out_store(out_at(vec4(0u, 0u, u32(sequences[row]), token), i.w), sum);
}
