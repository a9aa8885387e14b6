// y[n] from n alone: n itself, or uniform noise in [0, 1) by Philox 2x32-10.
#include wide_product

#param seed: vec2<u32>
#param first: vec2<u32>  // the 64-bit index of y[0]
#param count: u32
#output y

fn noise(low: u32, high: u32) -> f32 {
    var counter = vec2(low, high ^ p.seed.y);
    #unroll i < 10 {
        let key = p.seed.x + (i | p.zero) * 0x9e3779b9u;
        counter = vec2(product_high(counter.x, 0xd256d193u) ^ key ^ counter.y, counter.x * 0xd256d193u);
    }
    return f32(counter.x >> 8u) * 0x1p-24f;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let low = p.first.x + n;
    #if NOISE
    y_store(p.y_offset + n, noise(low, p.first.y + u32(low < n)));
    #else
    y_put(p.y_offset + n, low);
    #end
}
