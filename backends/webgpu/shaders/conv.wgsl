// conv2d as a matrix product, whose right side, the patches, is never stored.
// x is [N, G, C, H, W], weight [G, O, C, kH, kW], bias [., G, O] and y [N, G, O, H, W].
#include tiled_product
#include window

#param out_width: u32
#input x
#input weight
#loose bias
#output y

fn channel_and_tap(k: u32) -> vec3<u32> { return unravel(k, vec4(1u, p.depth, p.taps)).yzw; }

fn left(batch: vec2<u32>, m: u32, k: u32) -> f32 {
    let tap = channel_and_tap(k);
    return weight_load(weight_at(vec4(batch.y, m, tap.xy), tap.z));
}

fn right(batch: vec2<u32>, k: u32, n: u32) -> f32 {
    let tap = channel_and_tap(k);
    let pixel = pixel_of(row_and_column(n, p.out_width), tap.yz);
    if (!is_inside(pixel)) { return 0.0; }
    return x_load(x_at(vec4(batch, tap.x, pixel.x), pixel.y));
}

fn emit(batch: vec2<u32>, m: u32, n: u32, sums: vec4<f32>) {
    #unroll c < 4 {
        let place = row_and_column(n + c, p.out_width);
        let index = vec4(batch, m, place.x);
        if (n + c < p.columns) { y_store(y_at(index, place.y), sums[c] + bias_or(0.0, bias_at(index, 0u))); }
    }
}
