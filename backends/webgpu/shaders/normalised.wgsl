// (x - mean) / sqrt(variance + eps), for entries of any size.

// The mean is halved, so that no entry's distance from it overflows.
struct Normaliser {
    pivot: f32,  // half the mean, roughly
    residue: f32,  // what `pivot` lacks of that
    scale: f32,  // a power of two
    spread: f32,  // half of sqrt(variance + eps), times `scale`
}

fn half_from(pivot: f32, x: f32) -> f32 { return rounded(0.5 * x - pivot); }

fn normalised(x: f32, by: Normaliser) -> f32 {
    return rounded((half_from(by.pivot, x) - by.residue) * by.scale) / by.spread;
}
