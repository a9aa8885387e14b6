// What the code that is written for a user's mods calls. attention/mods.py writes that code, which
// follows this file.

namespace anyattn {

// A pair's b, h, i and j, and the buffer that fallback/attention/mod_arrays.py lays out.
struct ModPair {
  const device int32_t* words;
  int b, h, i, j;
};

enum { MOD_LINES_AT, MOD_FLOATS_AT, MOD_INTEGERS_AT };

// Signed overflow has no meaning in C++.
inline int wrapped(uint x) { return as_type<int>(x); }

inline int floor_divided(int a, int b) {
  if (b == -1) return wrapped(0u - uint(a));
  return a / b - (a % b != 0 && (a ^ b) < 0 ? 1 : 0);
}

inline bool outside(int index, int size) { return index < -size || index >= size; }

inline int offset(int index, int size) {
  return outside(index, size) ? 0 : index < 0 ? index + size : index;
}

// Metal has none. Near 0 this is the Taylor series, and elsewhere a Chebyshev fit of erfc.
inline float error_function(float x) {
  const float size = metal::fabs(x), square = x * x;
  if (size < 0.5f) {
    const float tail = -2.686617065e-2f + square * (5.223977625e-3f - square * 8.548327023e-4f);
    return x * (1.128379167f + square * (-3.761263890e-1f + square * (1.128379167e-1f + square * tail)));
  }
  const float t = (size - 3.0f) / (size + 3.0f);
  float fit = 1.877494648e-3f + t * (-5.131594360e-4f - t * 9.351062915e-5f);
  fit = 6.841075952e-2f + t * (-2.376569217e-2f + t * (2.284952149e-3f + t * fit));
  fit = -4.756225171e-2f + t * (1.296271749e-1f + t * (-1.192745186e-1f + t * fit));
  fit = 1.253008058f + t * (-1.356202139e-1f + t * fit);
  const float tail = size > 9.0f ? 0.0f : fit / (2.0f * size + 1.0f) * metal::precise::exp(-square);
  return x < 0.0f ? tail - 1.0f : 1.0f - tail;
}

}  // namespace anyattn
