// The gated delta rule for a few tokens. A thread takes one column of one head's state, which no
// other column depends on. Arrays are [., B, H, T, D], and states [., entries, H, Dk, Dv].
#include math

#param shape: vec4<u32>  // 1, sequences, Hv, Dv
#param first: u32
#param stop: u32
#param key_dim: u32
#param group: u32
#param scale: f32
#param normalizes: u32
#loose q
#loose k
#loose v
#loose g
#loose beta
#table sequences
#output last
#output out
#if IN_PLACE
fn given(at: vec4<u32>, column: u32) -> f32 { return bitcast<f32>(last_words[last_at(at, column)]); }
#else
#loose state
fn given(at: vec4<u32>, column: u32) -> f32 { return state_load(state_at(at, column)); }
#end

struct Column { read: i32, write: u32, head: u32, index: u32 }

// Row d of the column before token t.
fn held(column: Column, t: u32, d: u32) -> f32 {
    if (t > 0u) {
        return bitcast<f32>(last_words[last_at(vec4(0u, column.write, column.head, d), column.index)]);
    }
    if (column.read < 0) { return 0.0; }
    return given(vec4(0u, u32(column.read), column.head, d), column.index);
}

fn decay(token: vec4<u32>, d: u32, of_head: f32) -> f32 {
    if (p.g_last_stride == 0u) { return of_head; }
    return exp_of(g_load(g_at(token, d)));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = p.first + group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.stop) { return; }
    let i = unravel(n, p.shape);
    let row = sequences_at(vec4(i.y, 0u, 0u, 0u), 0u);
    if (sequences[row + 4u] < 0) { return; }
    let column = Column(sequences[row + 3u], u32(sequences[row + 4u]), i.z, i.w);
    let length = u32(sequences[row + 2u]);
    for (var d = 0u; length == 0u && d < p.key_dim; d++) {
        last_store(last_at(vec4(0u, column.write, i.z, d), i.w), held(column, 0u, d));
    }
    for (var t = 0u; t < length; t++) {
        let token = vec4(0u, u32(sequences[row]), i.z, u32(sequences[row + 1u]) + t);
        let keyed = vec4(token.xy, i.z / p.group, token.w);
        let of_head = exp_of(g_load(g_at(token, 0u)));
        var squares = vec2(0.0);
        var known = 0.0;
        for (var d = 0u; d < p.key_dim; d++) {
            let pair = vec2(q_load(q_at(keyed, d)), k_load(k_at(keyed, d)));
            squares += pair * pair;
            known += held(column, t, d) * decay(token, d, of_head) * pair.y;
        }
        let factors = select(vec2(1.0), 1.0 / sqrt(squares + 1e-6), p.normalizes != 0u);
        let residual = v_load(v_at(token, i.w)) - known * factors.y;
        let update = beta_load(beta_at(token, 0u)) * residual * factors.y;
        var sum = 0.0;
        for (var d = 0u; d < p.key_dim; d++) {
            let x = held(column, t, d) * decay(token, d, of_head) + k_load(k_at(keyed, d)) * update;
            last_store(last_at(vec4(0u, column.write, i.z, d), i.w), x);
            sum += x * q_load(q_at(keyed, d));
        }
        out_store(out_at(token, i.w), sum * factors.x * p.scale);
    }
}
