// Normalises x by statistics that are given for each channel, and broadcast over the rest.

#param shape: vec4<u32>
#param count: u32
#param eps: f32
#input x
#loose mean
#loose variance
#loose weight
#loose bias
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape);
    let centred = rounded(x_load(x_at(i, 0u)) - mean_load(mean_at(i, 0u)));
    let unit = centred / sqrt(variance_load(variance_at(i, 0u)) + p.eps);
    y_store(y_at(i, 0u), unit * weight_or(1.0, weight_at(i, 0u)) + bias_or(0.0, bias_at(i, 0u)));
}
