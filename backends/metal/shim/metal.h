// As much of the Metal Shading Language as our kernels use, in C++14.
//
// It includes no standard header, so it compiles quickly, and a kernel can use nothing else.
#pragma once

#include "threads.h"

// Address spaces mean nothing on a CPU. With this macro, clang checks that kernels never mix them.
#ifdef CHECK_ADDRESS_SPACES
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#else
#define device
#define constant
#define threadgroup
#endif
#define thread

// What emulator.py makes of `threadgroup type name[count];`.
#define THREADGROUP_ARRAY(type, name, count) \
  static threadgroup type name[count];       \
  shim::declare_array((void*)name, sizeof name)

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_LOG2E_F 1.44269504088896340736f

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short ushort;
typedef int int32_t;
typedef unsigned uint;
typedef long int64_t;
typedef unsigned long ulong;
typedef float float4 __attribute__((vector_size(16)));
typedef ulong ulong2 __attribute__((vector_size(16)));

template <typename To, typename From>
To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

#ifdef CHECK_ADDRESS_SPACES
// clang can't copy a class out of an address space, so two scalar types stand in.
typedef short float16_t;
typedef char16_t bfloat16_t;
#else
// Both round to nearest even.
struct float16_t {
  ushort bits;

  explicit float16_t(float x) {
    const float size = __builtin_fabsf(x);
    const uint wide = as_type<uint>(size);
    if (!(size < 65520.0f)) {
      bits = size != size ? 0x7e00 : 0x7c00;
    } else if (size < 1.0f / 16384) {  // A denormal counts steps of 2^-24, as floats near 0.5 do.
      bits = as_type<uint>(size + 0.5f) - as_type<uint>(0.5f);
    } else {
      bits = (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= as_type<uint>(x) >> 16 & 0x8000;
  }

  explicit operator float() const {
    const uint size = bits & 0x7fff, shift = size < 0x7c00 ? 112 : 224;
    const float x =
        size < 0x400 ? size / 16777216.0f : as_type<float>((size << 13) + (shift << 23));
    return as_type<float>(as_type<uint>(x) | uint(bits & 0x8000) << 16);
  }
};

struct bfloat16_t {
  ushort bits;

  explicit bfloat16_t(float x) {
    const uint wide = as_type<uint>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};
#endif

namespace metal {

// Templates, so that mixed types are refused, as Metal's overloads would refuse them.
template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float fmax(float a, float b) { return a > b || b != b ? a : b; }

namespace precise {
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float exp(float x) { return __builtin_expf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
}  // namespace precise

// Barriers and exchanges between lanes

enum class mem_flags { mem_threadgroup };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  shim::wait_for(shim::Wait::kThreadgroup, line);
}

inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  shim::wait_for(shim::Wait::kSimdgroup, line);
}

template <typename T>
T simd_shuffle_xor(T value, ushort mask, int line = __builtin_LINE()) {
  return shim::exchange(value, line)[shim::self->lane ^ mask];
}

inline bool simd_any(bool value, int line = __builtin_LINE()) {
  return __builtin_memchr(shim::exchange(value, line), true, shim::kLanes) != nullptr;
}

// Matrices. Metal doesn't say which lane holds what, so here lane 0 holds all and does all the
// work. It runs first in one order and last in the other.

struct simdgroup_float8x8 {
  float4 rows[8][2];
};

inline bool does_matrix_work(ulong signature) {
  shim::self->matrix_trace = shim::self->matrix_trace * 3 + signature;
  return shim::self->lane == 0;
}

template <typename T, int Columns, int Rows>
simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
  static_assert(Columns == 8 && Rows == 8, "matrices are 8x8");
  simdgroup_float8x8 m;
  if (does_matrix_work(1)) {
    for (auto& row : m.rows) row[0] = row[1] = float4{value, value, value, value};
  }
  return m;
}

inline void simdgroup_load(simdgroup_float8x8& m, const threadgroup float* from, ulong pitch,
                           ulong2 origin = ulong2{0, 0}, bool transpose = false) {
  if (!does_matrix_work(ulong(from) + pitch)) return;
  from += origin[1] * pitch + origin[0];
  const ulong down = transpose ? 1 : pitch, across = transpose ? pitch : 1;
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 2; ++j) {
      const threadgroup float* x = from + i * down + 4 * j * across;
      m.rows[i][j] = float4{x[0], x[across], x[2 * across], x[3 * across]};
    }
  }
}

inline void simdgroup_store(const simdgroup_float8x8& m, threadgroup float* to, ulong pitch) {
  if (!does_matrix_work(ulong(to) + pitch)) return;
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) to[i * pitch + j] = m.rows[i][j / 4][j % 4];
  }
}

// d = a . b + c, where d may be c.
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8& a,
                                          simdgroup_float8x8& b, simdgroup_float8x8& c) {
  if (!does_matrix_work(2)) return;
  for (int i = 0; i < 8; ++i) {
    float4 left = c.rows[i][0], right = c.rows[i][1];
    for (int k = 0; k < 8; ++k) {
      const float factor = a.rows[i][k / 4][k % 4];
      left += b.rows[k][0] * factor;
      right += b.rows[k][1] * factor;
    }
    d.rows[i][0] = left;
    d.rows[i][1] = right;
  }
}

}  // namespace metal
