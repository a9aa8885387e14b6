// max_pool2d (MAXIMUM) and avg_pool2d, with a thread for each output. x and y are [N, C, H, W].
#include window

#param shape: vec4<u32>
#param count: u32
#param counts_padding: u32
#input x
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape);
    var peak = minus_infinity();
    var sum = 0.0;
    var counted = 0u;
    for (var down = 0u; down < p.taps.x; down++) {
        var line = 0.0;
        for (var across = 0u; across < p.taps.y; across++) {
            let pixel = pixel_of(i.zw, vec2(down, across));
            counted += u32(is_inside(pixel)) | p.counts_padding;
            if (is_inside(pixel)) {
                let value = x_load(x_at(vec4(i.xy, pixel), 0u));
                peak = larger(peak, value);
                line += value;
            }
        }
        sum += line;
    }
    y_store(y_at(i, 0u), select(sum / f32(counted), peak, MAXIMUM));
}
