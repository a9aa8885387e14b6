// The moments of a row of x. Without CENTRED the mean is 0, so the variance is the mean square.
#include normalised
#include rows

#param eps: f32
#input x

alias Partial = vec4<f32>;
fn combined(a: Partial, b: Partial) -> Partial { return a + b; }

// Squares are summed at three scales, so that one sum neither overflows nor underflows.
const SCALES = vec3(1.0, 0x1p-76f, 0x1p80f);

struct Moments {
    normaliser: Normaliser,
    mean: f32,
    variance: f32,
}

fn moments(share: Share) -> Moments {
    let count = f32(p.length);
    let portion = rounded(1.0 / count);
    var pivot = 0.0;
    #if CENTRED
    // Counting from the first entry makes the mean of a constant row exact.
    let first = 0.5 * x_load(x_at(share.row, 0u));
    for (var i = share.lane; i < share.length; i += p.lanes) {
        pivot += rounded(half_from(first, x_load(x_at(share.row, i))) * portion);
    }
    pivot = rounded(first + across_row(share, vec4(pivot)).x);
    #end
    var sums = vec4(0.0);
    for (var i = share.lane; i < share.length; i += p.lanes) {
        let distance = half_from(pivot, x_load(x_at(share.row, i)));
        let scaled = bitcast<vec3<f32>>(bitcast<vec3<u32>>(distance * SCALES) | vec3(p.zero));
        sums += vec4(scaled * scaled, select(0.0, rounded(distance * portion), CENTRED));
    }
    sums = across_row(share, sums);

    var chosen = select(vec2(SCALES.x, sums.x), vec2(SCALES.z, sums.z), sums.x + p.eps < 0x1p-60f);
    chosen = select(chosen, vec2(SCALES.y, sums.y), size_bits(sums.x) >= size_bits(0x1p120f));
    let scale = rounded(chosen.x);
    let residue = rounded(sums.w * scale);
    let variance = larger(chosen.y / count - residue * residue, 0.0);
    let spread = sqrt(variance + 0.25 * rounded(rounded(p.eps * scale) * scale));
    return Moments(
        Normaliser(pivot, sums.w, scale, spread),
        2.0 * rounded(pivot + sums.w),
        4.0 * rounded(rounded(variance / scale) / scale),
    );
}
