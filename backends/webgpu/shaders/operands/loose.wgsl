// An input that is read too seldom to earn a shader for each dtype. It may be absent.
#param ${x}_dtype: u32
@group(0) @binding($binding) var<storage, read> ${x}_words: array<u32>;

fn has_$x() -> bool { return p.${x}_dtype != ABSENT; }
fn ${x}_flag(i: u32) -> bool { return widen_bool(${x}_words[i / 4u], i) != 0u; }

fn ${x}_load(i: u32) -> f32 {
    return widen_loose(${x}_words[loose_word(i, p.${x}_dtype)], i, p.${x}_dtype);
}

fn ${x}_or(otherwise: f32, i: u32) -> f32 {
    if (has_$x()) { return ${x}_load(i); }
    return otherwise;
}
