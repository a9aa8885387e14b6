// Comes before every shader: parameters, the grid, and the storage formats.
//
// WGSL need not honour infinities or NaN, so they are tested and made as bits. Every buffer is an
// array of words, so no format needs an extension. A value's "wide" form is one word: the bits of
// a float32, or an integer.

#param groups: u32
#param zero: u32

@group(0) @binding(0) var<uniform> p: Params;

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NAN = 0x7fc00000u;
const LOWEST = -0x1.fffffep127f;

// A function, since a constant expression may not be infinite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits | p.zero); }
fn minus_infinity() -> f32 { return from_bits(SIGN | INFINITY); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn is_nan(x: f32) -> bool { return size_bits(x) > INFINITY; }
fn are_finite(x: vec4<f32>) -> vec4<bool> { return (bitcast<vec4<u32>>(x) & vec4(INFINITY)) != vec4(INFINITY); }
fn is_minus_infinity(x: f32) -> bool { return bitcast<u32>(x) == (SIGN | INFINITY); }
fn with_sign_of(x: f32, size: f32) -> f32 {
    return bitcast<f32>(size_bits(size) | (bitcast<u32>(x) & SIGN));
}
fn nan_or(x: f32, y: f32) -> f32 { return select(y, x, is_nan(x)); }
fn larger(a: f32, b: f32) -> f32 { return nan_or(a, nan_or(b, select(a, b, b > a))); }

// `x`, hidden from a compiler that would reorder the arithmetic around it.
fn rounded(x: f32) -> f32 { return from_bits(bitcast<u32>(x)); }

// A grid has two axes, since one holds only 65,535 workgroups. It may have a few too many.
struct Thread {
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_id) local: vec3<u32>,
}

fn group_at(place: vec3<u32>, grid: vec3<u32>) -> u32 { return place.y * grid.x + place.x; }

// The row-major index of element `n`.
fn unravel(n: u32, shape: vec4<u32>) -> vec4<u32> {
    let z = n / shape.w;
    let y = z / shape.z;
    let x = y / shape.y;
    return vec4(x, y - x * shape.y, z - y * shape.z, n - z * shape.w);
}

// sum + m * v, as four fused multiply-adds of vectors.
fn multiply_add(m: mat4x4<f32>, v: vec4<f32>, sum: vec4<f32>) -> vec4<f32> {
    return fma(m[3], vec4(v.w), fma(m[2], vec4(v.z), fma(m[1], vec4(v.y), fma(m[0], vec4(v.x), sum))));
}

// Element `i` of an array, from the word that holds it.
fn widen_float32(word: u32, i: u32) -> u32 { return word; }
fn widen_int32(word: u32, i: u32) -> u32 { return word; }
fn widen_bfloat16(word: u32, i: u32) -> u32 { return (word >> (i % 2u * 16u)) << 16u; }
fn widen_uint16(word: u32, i: u32) -> u32 { return (word >> (i % 2u * 16u)) & 0xffffu; }
fn widen_uint8(word: u32, i: u32) -> u32 { return (word >> (i % 4u * 8u)) & 255u; }
fn widen_bool(word: u32, i: u32) -> u32 { return u32(widen_uint8(word, i) != 0u); }

fn widen_float16(word: u32, i: u32) -> u32 {
    let bits = word >> (i % 2u * 16u);
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(112u << 23u, 224u << 23u, size >= 0x7c00u);
    let small = bitcast<u32>(f32(size) * 0x1p-24f);
    return select(normal, small, size < 0x400u) | ((bits << 16u) & SIGN);
}

fn widen_int8(word: u32, i: u32) -> u32 {
    return bitcast<u32>(f32(bitcast<i32>(widen_uint8(word, i) << 24u) >> 24u));
}

fn widen_fp8(word: u32, i: u32) -> u32 {
    let code = widen_uint8(word, i);
    let size = code & 127u;
    let value = select((size << 20u) + (120u << 23u), bitcast<u32>(f32(size) * 0x1p-9f), size < 8u);
    return select(value, NAN, size == 127u) | ((code << 24u) & SIGN);
}

// Four elements at once. WGSL's `unpack2x16float` is one instruction on GPUs.
alias Quad_float32 = vec4<u32>;
alias Quad_half = vec2<u32>;
alias Quad_int8 = u32;
alias Quad_fp8 = u32;
alias Quad_int4 = u32;  // which holds two

fn quad_float32(words: vec4<u32>, dtype: u32, n: u32) -> vec4<f32> { return bitcast<vec4<f32>>(words); }

fn quad_half(words: vec2<u32>, dtype: u32, n: u32) -> vec4<f32> {
    if (dtype == FLOAT16) { return vec4(unpack2x16float(words.x), unpack2x16float(words.y)); }
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn quad_int8(word: u32, dtype: u32, n: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn quad_int4(word: u32, dtype: u32, n: u32) -> vec4<f32> {
    return vec4<f32>((vec4(word >> (n % 2u * 16u)) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) - 7.5;
}

// A code's bits, moved into a float16, are its value over 256. A cache holds no NaN code.
fn quad_fp8(word: u32, dtype: u32, n: u32) -> vec4<f32> {
    let even = unpack2x16float(((word & 0x007f007fu) << 7u) | ((word & 0x00800080u) << 8u));
    let odd = unpack2x16float(((word & 0x7f007f00u) >> 1u) | (word & 0x80008000u));
    return vec4(even.x, odd.x, even.y, odd.y) * 256.0;
}

// `bits >> count`, to the nearest and ties to even.
fn shift_to_even(bits: u32, count: u32) -> u32 {
    return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

// A wide value's stored bits. By hand, since `pack2x16float` may round toward zero.
fn narrow_float32(wide: u32) -> u32 { return wide; }
fn narrow_int32(wide: u32) -> u32 { return wide; }
fn narrow_uint16(wide: u32) -> u32 { return wide; }
fn narrow_uint8(wide: u32) -> u32 { return wide & 255u; }
fn narrow_bool(wide: u32) -> u32 { return u32(wide != 0u); }

fn narrow_bfloat16(wide: u32) -> u32 {
    return select(shift_to_even(wide, 16u), 0x7fc0u, (wide & ~SIGN) > INFINITY);
}

fn narrow_float16(wide: u32) -> u32 {
    let size = wide & ~SIGN;
    let normal = min(shift_to_even(size - (112u << 23u), 13u), 0x7c00u);
    let small = u32(round(bitcast<f32>(min(size, 113u << 23u)) * 0x1p24f));
    let bits = select(normal, small, size < (113u << 23u));
    return select(bits, 0x7e00u, size > INFINITY) | ((wide & SIGN) >> 16u);
}

fn narrow_int8(wide: u32) -> u32 {
    return bitcast<u32>(i32(round(clamp(bitcast<f32>(wide), -127.0, 127.0)))) & 255u;
}

fn narrow_fp8(wide: u32) -> u32 {
    let size = wide & ~SIGN;
    let normal = min(shift_to_even(size - (120u << 23u), 20u), 126u);
    let small = u32(round(bitcast<f32>(min(size, 121u << 23u)) * 0x1p9f));
    let bits = select(normal, small, size < (121u << 23u));
    return select(bits, 127u, size > INFINITY) | ((wide & SIGN) >> 24u);
}

// Dtypes that are told at run time.
const ABSENT = 0u;
const FLOAT32 = 1u;
const FLOAT16 = 2u;
const BFLOAT16 = 3u;
const FP8 = 4u;
const INT8 = 5u;
const BOOL = 6u;
const INT4 = 7u;

fn loose_word(i: u32, dtype: u32) -> u32 { return i >> min(dtype / 2u, 2u); }

fn widen_loose(word: u32, i: u32, dtype: u32) -> f32 {
    let half_wide = select(widen_bfloat16(word, i), widen_float16(word, i), dtype == FLOAT16);
    return bitcast<f32>(select(half_wide, word, dtype == FLOAT32));
}

// With int4, `i` counts bytes, and `column` says which half.
fn widen_any(word: u32, i: u32, dtype: u32, column: u32) -> f32 {
    if (dtype == INT4) { return f32((widen_uint8(word, i) >> (column % 2u * 4u)) & 15u) - 7.5; }
    if (dtype < FP8) { return widen_loose(word, i, dtype); }
    return bitcast<f32>(select(widen_int8(word, i), widen_fp8(word, i), dtype == FP8));
}
