// Angles as fractions of a turn, in 64-bit fixed point (high word, low word). Whole turns drop out
// as the integers wrap, so an angle of any size keeps its accuracy.
#include wide_product

// Word `n` after the point of 1 / (2 pi).
fn turns_per_radian(n: i32) -> u32 {
    var words = array(
        0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u,
        0x36d8a566u, 0x4f10e410u, 0x7f9458eau,
    );
    return select(words[clamp(n, 0, 6)], 0u, n < 0);
}

// The 32 bits from bit `first` on.
fn turn_bits(first: i32) -> u32 {
    let shift = u32(first & 31);
    let next = turns_per_radian((first >> 5u) + 1);
    return (turns_per_radian(first >> 5u) << shift) | ((next >> 1u) >> (31u - shift));
}

fn negated(turns: vec2<u32>) -> vec2<u32> { return vec2(~turns.x + u32(turns.y == 0u), 0u - turns.y); }

fn times(turns: vec2<u32>, n: u32) -> vec2<u32> {
    return vec2(turns.x * n + product_high(turns.y, n), turns.y * n);
}

// Payne and Hanek's reduction: x is m * 2^e, and only some bits of 1 / (2 pi) matter to each e.
fn turns_of(x: f32) -> vec2<u32> {
    let e = i32(size_bits(x) >> 23u) - 150;
    let m = (size_bits(x) & 0x7fffffu) | 0x800000u;
    let most = times(vec2(turn_bits(e), turn_bits(e + 32)), m);
    let low = most.y + product_high(turn_bits(e + 64), m);
    let turns = vec2(most.x + u32(low < most.y), low);
    return select(turns, negated(turns), x < 0.0);
}

// (cos, sin), for |r| up to pi / 4.
fn near_rotation(r: f32) -> vec2<f32> {
    let z = r * r;
    let even = -0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 - z / 3628800.0)));
    let odd = -1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0));
    return vec2(1.0 + z * even, r + r * z * odd);
}

// (cos, sin).
fn rotation(turns: vec2<u32>) -> vec2<f32> {
    let quarters = (turns.x + (1u << 29u)) >> 30u;
    let rest = f32(bitcast<i32>(turns.x - (quarters << 30u))) + f32(turns.y) * 0x1p-32f;
    let near = near_rotation(rest * (6.283185307179586 / 4294967296.0));
    let turned = select(near, vec2(-near.y, near.x), (quarters & 1u) != 0u);
    return select(turned, -turned, quarters >= 2u);
}

fn rotation_by(x: f32) -> vec2<f32> {
    let y = select(rotation(turns_of(x)), near_rotation(x), abs(x) < 0.785);
    return select(y, vec2(from_bits(NAN)), size_bits(x) >= INFINITY);
}

fn cos_of(x: f32) -> f32 { return rotation_by(x).x; }
fn sin_of(x: f32) -> f32 { return rotation_by(x).y; }
