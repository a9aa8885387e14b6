// An input that is read four elements at a time, along its fifth axis. `quad` gives those from
// 4 * n on, of a row of `size` that starts at `row`, and zeros past the row's end.
#param ${x}_dtype: u32
#if ALIGNED
@group(0) @binding($binding) var<storage, read> ${x}_quads: array<Quad_$format>;

fn ${x}_quad(row: u32, n: u32, size: u32) -> vec4<f32> {
    if (4u * n >= size) { return vec4(0.0); }
    return quad_$format(${x}_quads[row / 4u + (n >> $halved)], p.${x}_dtype, n);
}
#else
@group(0) @binding($binding) var<storage, read> ${x}_words: array<u32>;

fn ${x}_quad(row: u32, n: u32, size: u32) -> vec4<f32> {
    if (4u * n >= size) { return vec4(0.0); }
    var values = vec4(0.0);
    #unroll c < 4 {
        let column = min(4u * n + c, size - 1u);
        let i = row + (column >> u32(p.${x}_dtype == INT4)) * p.${x}_last_stride;
        let value = widen_any(${x}_words[loose_word(i, p.${x}_dtype)], i, p.${x}_dtype, column);
        values[c] = select(0.0, value, 4u * n + c < size);
    }
    return values;
}
#end
