// The primitives that aren't functions of one float. They take and give wide values.
#include mix

fn as_float(a: u32) -> f32 { return bitcast<f32>(a); }
fn are_numbers(a: u32, b: u32) -> bool { return max(a & ~SIGN, b & ~SIGN) <= INFINITY; }

// An integer that sorts as the float does, even where a device flushes denormals.
fn rank(a: u32) -> i32 { return select(i32(a & ~SIGN), -i32(a & ~SIGN), a >= SIGN); }

fn add_floats(a: u32, b: u32) -> u32 { return bitcast<u32>(as_float(a) + as_float(b)); }
fn sub_floats(a: u32, b: u32) -> u32 { return bitcast<u32>(as_float(a) - as_float(b)); }
fn mul_floats(a: u32, b: u32) -> u32 { return bitcast<u32>(as_float(a) * as_float(b)); }
fn less_floats(a: u32, b: u32) -> u32 { return u32(are_numbers(a, b) && rank(a) < rank(b)); }
fn equal_floats(a: u32, b: u32) -> u32 { return u32(are_numbers(a, b) && rank(a) == rank(b)); }

// GPUs multiply by the reciprocal, which for the largest divisors is a denormal that they flush.
fn div_floats(a: u32, b: u32) -> u32 {
    let scale = select(1.0, 0.25, (b & ~SIGN) > (252u << 23u));
    return bitcast<u32>(rounded(as_float(a) * scale) / rounded(as_float(b) * scale));
}

fn maximum_floats(a: u32, b: u32) -> u32 {
    return select(NAN, select(a, b, rank(a) < rank(b)), are_numbers(a, b));
}

fn add_integers(a: u32, b: u32) -> u32 { return a + b; }
fn sub_integers(a: u32, b: u32) -> u32 { return a - b; }
fn mul_integers(a: u32, b: u32) -> u32 { return a * b; }
fn less_integers(a: u32, b: u32) -> u32 { return u32(bitcast<i32>(a) < bitcast<i32>(b)); }
fn equal_integers(a: u32, b: u32) -> u32 { return u32(a == b); }
fn maximum_integers(a: u32, b: u32) -> u32 { return select(a, b, less_integers(a, b) != 0u); }

fn copy(a: u32) -> u32 { return a; }
fn float_to_bool(a: u32) -> u32 { return a & ~SIGN; }
fn float_to_integer(a: u32) -> u32 { return bitcast<u32>(i32(as_float(a))); }
fn integer_to_float(a: u32) -> u32 { return bitcast<u32>(f32(bitcast<i32>(a))); }
fn dropout_stays(row_word: u32, key_word: u32, threshold: u32) -> u32 {
    return u32(stays(row_word, key_word, threshold));
}
fn choose(condition: u32, a: u32, b: u32) -> u32 { return select(b, a, condition != 0u); }
