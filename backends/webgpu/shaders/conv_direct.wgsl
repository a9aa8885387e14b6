// conv2d with a thread for each output, for groups too narrow to fill a tile, such as depthwise
// ones. The operands are those of conv.wgsl.
#include window

#param shape: vec4<u32>  // N, G, O and pixels
#param count: u32
#param depth: u32
#param out_width: u32
#input x
#input weight
#loose bias
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape);
    let place = row_and_column(i.w, p.out_width);
    var sum = 0.0;
    for (var k = 0u; k < p.depth; k++) {
        let tap = unravel(k, vec4(1u, p.depth, p.taps)).yzw;
        let pixel = pixel_of(place, tap.yz);
        var value = 0.0;
        if (is_inside(pixel)) { value = x_load(x_at(vec4(i.xy, tap.x, pixel.x), pixel.y)); }
        sum += value * weight_load(weight_at(vec4(i.yz, tap.xy), tap.z));
    }
    let index = vec4(i.xyz, place.x);
    y_store(y_at(index, place.y), sum + bias_or(0.0, bias_at(index, 0u)));
}
