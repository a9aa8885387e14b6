// A thread turns four pairs. Axes: batch, head, token, pair, and the pair's two members.
#include turns

#param shape: vec4<u32>
#param count: u32
#param pairs: u32
#input x
#table positions
#if GIVEN_FREQUENCIES
#loose frequencies  // in radians a position
#else
#input frequencies  // in turns a position, as two words
#end
#output y

fn turned(i: vec4<u32>) -> vec2<f32> {
    #if GIVEN_FREQUENCIES
    let radians = frequencies_load(frequencies_at(i, 0u));
    let frequency = turns_of(radians);
    let is_angle = size_bits(radians) < INFINITY;
    #else
    let at = frequencies_at(i, 0u);
    let frequency = vec2(frequencies_wide(at), frequencies_wide(at + 1u));
    let is_angle = true;
    #end
    let position = positions[positions_at(i, 0u)];
    let turns = times(frequency, bitcast<u32>(abs(position)));
    let signed_turns = select(turns, negated(turns), position < 0);
    let turn = select(vec2(from_bits(NAN)), rotation(signed_turns), is_angle);
    let a = x_load(x_at(i, 0u));
    let b = x_load(x_at(i, 1u));
    return vec2(a * turn.x - b * turn.y, a * turn.y + b * turn.x);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape) * vec4(1u, 1u, 1u, 4u);
    var pairs = mat4x2<f32>();
    #unroll c < 4 {
        pairs[c] = turned(vec4(i.xyz, min(i.w + c, p.pairs - 1u)));
    }
    let left = p.pairs - i.w;
    if (left >= 4u && p.y_last_stride == 1u && p.y_strides.w == 2u) {  // They are interleaved.
        y_store_quad(y_at(i, 0u), 1u, 4u, vec4(pairs[0], pairs[1]));
        y_store_quad(y_at(i, 0u) + 4u, 1u, 4u, vec4(pairs[2], pairs[3]));
    } else {
        y_store_quad(y_at(i, 0u), p.y_strides.w, left, transpose(pairs)[0]);
        y_store_quad(y_at(i, 1u), p.y_strides.w, left, transpose(pairs)[1]);
    }
}
