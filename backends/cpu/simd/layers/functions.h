// The activations and the arithmetic, each as a function of one vector. The second argument is the
// other operand, or else the op's parameter. elementwise.h has the table of their names.

// The highest power comes first.
template <size_t N>
ANYATTN_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec sum = splat(coefficients[0]);
  UNROLLED_FOR (size_t i = 1; i < N; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// On every instruction set, a NaN as the second operand gets through.
ANYATTN_INLINE Vec at_least(float low, Vec x) { return max(splat(low), x); }
ANYATTN_INLINE Vec at_most(float high, Vec x) { return min(splat(high), x); }

// e^x as 2^whole * e^rest. The multiple of log(2) comes out exactly, or the tails would lose
// digits.
struct Exponent {
  // Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
  static constexpr float kRounder = 0x1.8p23f + 127;
  static constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  Vec rounded, rest;

  ANYATTN_INLINE explicit Exponent(Vec x) : rounded(fma(x, splat(kLog2E), splat(kRounder))) {
    rest = fma(whole(), splat(-kLn2Low), fma(whole(), splat(-kLn2High), x));
  }
  // Of a * b, which is never rounded.
  ANYATTN_INLINE Exponent(Vec a, Vec b) : rounded(fma(a * b, splat(kLog2E), splat(kRounder))) {
    rest = fma(whole(), splat(-kLn2Low), fma(a, b, whole() * -kLn2High));
  }
  ANYATTN_INLINE Vec whole() const { return rounded - kRounder; }
  // For x from -88 to 88. It is 0 below float32's normal numbers.
  ANYATTN_INLINE Vec power_of_two() const { return (Vec)((Bits)rounded << 23); }

  // Both polynomials are minimax fits, with relative errors of 9e-8 and 1.3e-8.
  ANYATTN_INLINE Vec exp() const {
    return power_of_two() * polynomial(rest, {8.290284313e-3f, 4.189810157e-2f, 1.666763723e-1f,
                                              4.999914765e-1f, 9.999997020e-1f, 1.f});
  }
  ANYATTN_INLINE Vec expm1_of_rest() const {
    const Vec series = polynomial(rest, {1.388251898e-3f, 8.366539143e-3f, 4.166720062e-2f,
                                         1.666654348e-1f, 4.999999702e-1f});
    return fma(series, rest * rest, rest);
  }
};

// For x up to 88.
ANYATTN_INLINE Vec bounded_exp(Vec x) { return Exponent(at_least(-88, x)).exp(); }

ANYATTN_INLINE Vec bounded_expm1(Vec x) {
  const Exponent e(at_least(-88, x));
  return fma(e.expm1_of_rest(), e.power_of_two(), e.power_of_two() - 1.f);
}

// log((1 + s) / (1 - s)) for s up to 1/3 in size, with a relative error of 5e-9.
ANYATTN_INLINE Vec twice_atanh(Vec s) {
  return s * polynomial(s * s,
                        {2.801221013e-1f, 2.800176442e-1f, 4.002152979e-1f, 6.666641831e-1f, 2.f});
}

namespace functions {

ANYATTN_INLINE Vec copy(Vec x, Vec) { return x; }
ANYATTN_INLINE Vec add(Vec a, Vec b) { return a + b; }
ANYATTN_INLINE Vec sub(Vec a, Vec b) { return a - b; }
ANYATTN_INLINE Vec mul(Vec a, Vec b) { return a * b; }
ANYATTN_INLINE Vec div(Vec a, Vec b) { return a / b; }
ANYATTN_INLINE Vec reversed_sub(Vec a, Vec b) { return b - a; }
ANYATTN_INLINE Vec reversed_div(Vec a, Vec b) { return b / a; }
ANYATTN_INLINE Vec maximum(Vec a, Vec b) { return a == a ? max(a, b) : a; }
ANYATTN_INLINE Vec sqrt(Vec x, Vec) { return square_root(x); }
ANYATTN_INLINE Vec hyperbolic_tangent(Vec x, Vec) { return tanh(x); }

// The power of two comes in two factors, so that the result can be denormal or infinite.
ANYATTN_INLINE Vec exp(Vec x, Vec) {
  const Exponent e(at_most(89, at_least(-104, x)));
  const Ints whole = (Ints)e.rounded - (Ints)splat(Exponent::kRounder), half = whole >> 1;
  const Vec first = x < -104.f ? Vec{} : (Vec)((Bits)(half + 127) << 23);
  return fma(e.expm1_of_rest(), first, first) * (Vec)((Bits)(whole - half + 127) << 23);
}

ANYATTN_INLINE Vec expm1(Vec x, Vec) { return x > 88.f ? exp(x, x) : bounded_expm1(x); }

ANYATTN_INLINE Vec log(Vec x, Vec) {
  const Bits bits = (Bits)(x < FLT_MIN ? x * 0x1p23f : x);
  const Ints power = (Ints)(bits - (Bits)splat(0.70710678f)) >> 23;
  const Vec near_one = (Vec)(bits - ((Bits)power << 23));
  const Vec whole = __builtin_convertvector(x < FLT_MIN ? power - 23 : power, Vec);
  const Vec y = fma(whole, splat(0.693147181f), twice_atanh((near_one - 1.f) / (near_one + 1.f)));
  const Vec not_positive = x == 0.f ? splat(-INFINITY) : splat(NAN);
  return x > 0.f ? (x < INFINITY ? y : x) : not_positive;
}

ANYATTN_INLINE Vec log1p(Vec x, Vec) {
  return abs(x) < 0.5f ? (abs(x) < 0x1p-25f ? x : twice_atanh(x / (x + 2.f))) : log(x + 1.f, x);
}

// The quotient is a minimax fit of e^(z^2) erfc(z), with a relative error of 6e-9.
ANYATTN_INLINE Vec erfc(Vec x, Vec) {
  const Vec z = at_most(9.38f, abs(x));
  const Vec above =
      polynomial(z, {3.255457804e-2f, 2.281511277e-1f, 7.294532061e-1f, 1.236455321f, 1.f});
  const Vec below = polynomial(
      z, {5.770077556e-2f, 4.044142663e-1f, 1.321334362f, 2.397876024f, 2.364834785f, 1.f});
  const Vec tail = Exponent(-z, z).exp() * (above / below);
  return x < 0.f ? 2.f - tail : tail;
}

ANYATTN_INLINE Vec relu(Vec x, Vec) { return at_least(0, x); }
ANYATTN_INLINE Vec leaky_relu(Vec x, Vec slope) { return x < 0.f ? x * slope : x; }
ANYATTN_INLINE Vec elu(Vec x, Vec alpha) { return x > 0.f ? x : bounded_expm1(x) * alpha; }

ANYATTN_INLINE Vec sigmoid(Vec x, Vec) {
  const Vec odds = bounded_exp(at_most(30, x));
  return odds / (odds + 1.f);
}

ANYATTN_INLINE Vec silu(Vec x, Vec) { return x * sigmoid(x, x); }

// tanh(log(1 + e)) is n / (n + 2), where n is e (e + 2).
ANYATTN_INLINE Vec mish(Vec x, Vec) {
  const Vec e = bounded_exp(at_most(30, x)), n = e * (e + 2.f);
  return x * (n / (n + 2.f));
}

ANYATTN_INLINE Vec softplus(Vec x, Vec beta) {
  const Vec z = x * beta, small = bounded_exp(-abs(z));
  return fma(twice_atanh(small / (small + 2.f)), 1.f / beta, z > 0.f ? x : Vec{});
}

// As `erfc`, with the fit made for z / sqrt(2), which then needn't be rounded.
ANYATTN_INLINE Vec gelu(Vec x, Vec) {
  const Vec z = at_most(13.26f, abs(x));
  const Vec above =
      polynomial(z, {3.990849014e-3f, 3.979932889e-2f, 1.807773411e-1f, 4.350012243e-1f, 0.5f});
  const Vec below = polynomial(
      z, {1.000342891e-2f, 9.976965189e-2f, 4.629769623e-1f, 1.192332745f, 1.667887211f, 1.f});
  const Vec tail = Exponent(z * -0.5f, z).exp() * (above / below);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// For bfloat16, whose step is over ten times this one's error. It fits the tail's base-2 logarithm.
ANYATTN_INLINE Vec coarse_gelu(Vec x, Vec) {
  // Even and odd powers make two short chains. One long one would leave the processor waiting.
  const Vec z = at_most(13.26f, abs(x));
  const Vec even = polynomial(
      z * z, {2.58178883e-8f, 4.61424679e-5f, 7.32953319e-3f, -4.63180102e-1f, -1.00019403f});
  const Vec odd =
      polynomial(z * z, {-1.66279282e-6f, -7.28546662e-4f, -5.05270693e-2f, -1.14883965f});
  const Vec power = at_least(-127, fma(odd, z, even)), rounded = power + Exponent::kRounder;
  const Vec rest = power - (rounded - Exponent::kRounder);
  const Vec rise = fma(polynomial(rest, {5.5171e-2f, 2.42611e-1f}), rest * rest,
                       polynomial(rest, {6.93261e-1f, 9.99928e-1f}));
  const Vec part = x * (Vec)((Bits)rounded << 23) * rise;
  return x < 0.f ? part : x < INFINITY ? x - part : x;
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
ANYATTN_INLINE Vec gelu_tanh(Vec x, Vec) {
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)), x);
}

}  // namespace functions
