// Activations, in forms that neither overflow nor cancel in their tails.
#include math

fn relu_of(x: f32) -> f32 { return larger(x, 0.0); }
fn leaky_relu_of(x: f32) -> f32 { return select(x, x * p.parameter, x < 0.0); }
fn elu_of(x: f32) -> f32 { return select(expm1_of(x) * p.parameter, x, x > 0.0); }

fn sigmoid_of(x: f32) -> f32 {
    let small = exp_of(-abs(x));
    return select(1.0, small, x < 0.0) / (small + 1.0);
}

fn silu_of(x: f32) -> f32 { return x * sigmoid_of(x); }

fn softplus_of(x: f32) -> f32 {
    let z = x * p.parameter;
    return select(0.0, x, z > 0.0) + log1p_of(exp_of(-abs(z))) / p.parameter;
}

// tanh(log(1 + e)) = n / (n + 2), where n = e (e + 2).
fn mish_of(x: f32) -> f32 {
    let e = exp_of(min(x, 20.0));
    let n = e * (e + 2.0);
    return select(x * rounded(n / (n + 2.0)), x, x > 20.0);
}

fn gelu_of(x: f32) -> f32 {
    let size = min(abs(x), 30.0);
    let tail = 0.5 * scaled_erfc(size * 0.70710678) * bell(size, 0.5);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
fn gelu_tanh_of(x: f32) -> f32 {
    let near = clamp(x, -30.0, 30.0);
    return x * sigmoid_of(near * (near * near * 0.044715 + 1.0) * 1.5957691216057308);
}
