// y = a @ b + addend. Axes: two of batch, m, n and k.
#include tiled_product

#input a
#input b
#loose addend
#output y

fn left(batch: vec2<u32>, m: u32, k: u32) -> f32 { return a_load(a_at(vec4(batch, m, 0u), k)); }
fn right(batch: vec2<u32>, k: u32, n: u32) -> f32 { return b_load(b_at(vec4(batch, 0u, n), k)); }

fn emit(batch: vec2<u32>, m: u32, n: u32, sum: f32) {
    let index = vec4(batch, m, n);
    y_store(y_at(index, 0u), sum + addend_or(0.0, addend_at(index, 0u)));
}
