// Normalises x by statistics that are given for each channel, and broadcast over the rest.
#include normalised

#param shape: vec4<u32>
#param count: u32
#param eps: f32
#input x
#if TRAINING
#input normalisers  // as batch_statistics.wgsl leaves them
#else
#loose mean
#loose variance
#end
#loose weight
#loose bias
#output y

fn normaliser_of(i: vec4<u32>) -> Normaliser {
    #if TRAINING
    let at = normalisers_at(i, 0u);
    return Normaliser(
        normalisers_load(at), normalisers_load(at + 1u), normalisers_load(at + 2u), normalisers_load(at + 3u)
    );
    #else
    let spread = sqrt(variance_load(variance_at(i, 0u)) + p.eps);
    return Normaliser(0.5 * mean_load(mean_at(i, 0u)), 0.0, 1.0, 0.5 * spread);
    #end
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let i = unravel(n, p.shape);
    let unit = normalised(x_load(x_at(i, 0u)), normaliser_of(i));
    y_store(y_at(i, 0u), unit * weight_or(1.0, weight_at(i, 0u)) + bias_or(0.0, bias_at(i, 0u)));
}
