// y = a @ b + addend. Axes: two of batch, m, n and k.
#include tiled_product

#input a
#input b
#loose addend
#output y

fn left(batch: vec2<u32>, m: u32, k: u32) -> f32 { return a_load(a_at(vec4(batch, m, 0u), k)); }
fn right(batch: vec2<u32>, k: u32, n: u32) -> f32 { return b_load(b_at(vec4(batch, 0u, n), k)); }

fn emit(batch: vec2<u32>, m: u32, n: u32, sums: vec4<f32>) {
    var values = sums;
    #unroll c < 4 {
        values[c] += addend_or(0.0, addend_at(vec4(batch, m, min(n + c, p.columns - 1u)), 0u));
    }
    y_store_quad(y_at(vec4(batch, m, n), 0u), p.y_strides.w, p.columns - n, values);
}
