// Functions with relative accuracy and IEEE's special values. WGSL's own promise neither: its exp
// may be off by 3 + 2|x| ulps, its log near 1 by 2^-21, and its sin past pi by anything.

const LN2_HIGH = 0.693359375;  // Few bits, so that its multiples are exact.
const LN2_LOW = -2.12194440e-4;

fn power_of_two(n: i32) -> f32 { return bitcast<f32>(u32(n + 127) << 23u); }

// exp(r) - 1, for |r| up to 0.5.
fn expm1_series(r: f32) -> f32 {
    let tail = 1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0 + r * (1.0 / 40320.0)));
    return r + r * r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * tail)));
}

fn exp_of(x: f32) -> f32 {
    let bounded = clamp(x, -110.0, 90.0);
    let n = round(bounded * 1.44269504);
    let r = rounded(bounded - n * LN2_HIGH) - n * LN2_LOW;
    // In two products, as 2^n itself may not be a float32.
    let some = i32(n) >> 1u;
    let y = rounded((1.0 + expm1_series(r)) * power_of_two(some)) * power_of_two(i32(n) - some);
    return nan_or(x, select(y, from_bits(INFINITY), x > 88.7228317));
}

fn expm1_of(x: f32) -> f32 {
    return nan_or(x, select(exp_of(x) - 1.0, expm1_series(x), abs(x) < 0.5));
}

// log(1 + f) = 2 atanh(f / (2 + f)), for f from -0.3 to 0.42.
fn log1p_series(f: f32) -> f32 {
    let s = f / (2.0 + f);
    let z = s * s;
    return f - s * (f - z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

fn log_of(x: f32) -> f32 {
    let is_denormal = size_bits(x) < (1u << 23u);
    let bits = select(size_bits(x), bitcast<u32>(f32(size_bits(x))), is_denormal);
    let exponent = (i32(bits) - 0x3f3504f3) >> 23u;  // So the rest lies around 1.
    let rest = bitcast<f32>(i32(bits) - (exponent << 23u));
    let n = f32(exponent - select(0, 149, is_denormal));
    var y = rounded(log1p_series(rest - 1.0) + n * LN2_LOW) + n * LN2_HIGH;
    y = select(y, x, size_bits(x) >= INFINITY);
    y = select(y, from_bits(NAN), bitcast<u32>(x) > SIGN);
    return select(y, minus_infinity(), size_bits(x) == 0u);
}

fn log1p_of(x: f32) -> f32 {
    return nan_or(x, select(log_of(rounded(1.0 + x)), log1p_series(x), x > -0.3 && x < 0.42));
}

fn sqrt_of(x: f32) -> f32 {
    let y = select(sqrt(x), x, size_bits(x) >= INFINITY || size_bits(x) == 0u);
    return select(y, from_bits(NAN), bitcast<u32>(x) > SIGN);
}

fn tanh_of(x: f32) -> f32 {
    let grown = expm1_of(2.0 * min(abs(x), 10.0));
    return nan_or(x, with_sign_of(x, select(grown / (grown + 2.0), 1.0, abs(x) > 9.1)));
}

// exp(x^2) erfc(x), for x from 0: a Chebyshev fit in (x - 3) / (x + 3).
fn scaled_erfc(x: f32) -> f32 {
    let t = (x - 3.0) / (x + 3.0);
    var fit = -2.376569217e-02 + t * (2.284952149e-03 + t * (1.877494648e-03
        + t * (-5.131594360e-04 + t * -9.351062915e-05)));
    fit = 1.296271749e-01 + t * (-1.192745186e-01 + t * (6.841075952e-02 + t * fit));
    fit = 1.253008058 + t * (-1.356202139e-01 + t * (-4.756225171e-02 + t * fit));
    return fit / (2.0 * x + 1.0);
}

// exp(-factor * x^2). Rounding x^2 would cost the tail its accuracy, so it is taken in two parts.
fn bell(x: f32, factor: f32) -> f32 {
    let coarse = trunc(x * 64.0) / 64.0;
    return exp_of(factor * rounded(coarse - x) * (coarse + x)) * exp_of(-factor * coarse * coarse);
}

fn erfc_of(x: f32) -> f32 {
    let size = min(abs(x), 30.0);
    let tail = scaled_erfc(size) * bell(size, 1.0);
    return nan_or(x, select(tail, 2.0 - tail, x < 0.0));
}
