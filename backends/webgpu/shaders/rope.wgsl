// A thread turns one pair. Axes: batch, head, token, pair, and the pair's two members.
#include turns

#param shape: vec4<u32>
#param count: u32
#input x
#table positions
#if GIVEN_FREQUENCIES
#loose frequencies  // in radians a position
#else
#input frequencies  // in turns a position, as two words
#end
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape);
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
    y_store(y_at(i, 0u), a * turn.x - b * turn.y);
    y_store(y_at(i, 1u), a * turn.y + b * turn.x);
}
