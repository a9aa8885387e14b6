// AVX-512's instructions in software, as Intel's manual defines them. Included before the
// extension's sources, it lets any processor with AVX2 run the builds for AVX-512 and AVX512-BF16.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "vectors/attention_build.h"

#undef ANYATTN_BEGIN_TARGET
#undef ANYATTN_END_TARGET
#define ANYATTN_BEGIN_TARGET(features)
#define ANYATTN_END_TARGET

// In place of processor.cpp's, which would ask. It is weak, since every file includes this one.
namespace anyattn {
__attribute__((weak)) std::vector<std::string_view> processor_sets() {
  return {"avx512_bf16", "avx512"};
}
}  // namespace anyattn

namespace stand_in {

template <class T>
struct Of {
  typedef T Whole __attribute__((vector_size(64)));
  static constexpr int kCount = 64 / sizeof(T);
};
template <class T, class V>
auto as(V x) {
  return (typename Of<T>::Whole)x;
}
template <class T, class F>
auto each(F f) {
  typename Of<T>::Whole result;
  for (int i = 0; i < Of<T>::kCount; ++i) result[i] = f(i);
  return result;
}
template <class T, class F>
uint64_t bits(F f) {
  uint64_t mask = 0;
  for (int i = 0; i < Of<T>::kCount; ++i) mask |= uint64_t{f(i)} << i;
  return mask;
}
template <class T, class V>
T part(const V& x, int index) {
  T result;
  std::memcpy(&result, reinterpret_cast<const char*>(&x) + index * sizeof(T), sizeof(T));
  return result;
}

// Zips the low or the high halves of each 16 bytes.
template <class T, int high, class V>
V unpack(V a, V b) {
  constexpr int n = 16 / sizeof(T);
  return (V)each<T>(
      [&](int i) { return part<T>(i % 2 ? b : a, i / n * n + high * n / 2 + i % n / 2); });
}
template <class T, class V>
V permute(V a, __m512i order, V b) {
  constexpr int n = Of<T>::kCount;
  return (V)each<T>([&](int i) {
    const T index = as<T>(order)[i];
    return part<T>(index & n ? b : a, index % n);
  });
}
template <class T, class V>
V load_some(unsigned lanes, const void* from) {
  V x = {};
  std::memcpy(&x, from, __builtin_popcount(lanes) * sizeof(T));  // They are the first lanes.
  return x;
}

// The bfloat16 instructions take every denormal for 0.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }
inline float widened(__m512bh x, int i) {
  return flushed(part<float>(uint32_t{part<uint16_t>(x, i)} << 16, 0));
}
inline uint16_t rounded(float x) {
  const uint32_t word = part<uint32_t>(flushed(x), 0);
  return x != x ? word >> 16 | 0x40 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

// Most instructions do to 64 bytes what one of AVX2's does to 32.
template <class Result = __m512, class F>
Result halves(F f) {
  const decltype(f(0)) both[] = {f(0), f(1)};
  return part<Result>(both, 0);
}
inline __m256 half(__m512 x, int h) { return part<__m256>(x, h); }

inline __m512 set1(float x) {
  return halves([&](int) { return _mm256_set1_ps(x); });
}
inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return halves([&](int h) { return _mm256_fmadd_ps(half(a, h), half(b, h), half(c, h)); });
}
inline __m512 max(__m512 a, __m512 b) {
  return halves([&](int h) { return _mm256_max_ps(half(a, h), half(b, h)); });
}
inline __m512 min(__m512 a, __m512 b) {
  return halves([&](int h) { return _mm256_min_ps(half(a, h), half(b, h)); });
}
inline __m512 sqrt(__m512 x) {
  return halves([&](int h) { return _mm256_sqrt_ps(half(x, h)); });
}
inline __m512 from_half(__m256i x) {
  return halves([&](int h) { return _mm256_cvtph_ps(part<__m128i>(x, h)); });
}
inline __m256i to_half(__m512 x) {
  return halves<__m256i>([&](int h) { return _mm256_cvtps_ph(half(x, h), _MM_FROUND_NO_EXC); });
}
template <int order>
__m512 shuffle(__m512 a, __m512 b) {
  return halves([&](int h) { return _mm256_shuffle_ps(half(a, h), half(b, h), order); });
}
inline __m512i shuffle_pieces(__m512i a, __m512i b, int order) {
  return (__m512i)each<int32_t>(
      [&](int i) { return part<int32_t>(i < 8 ? a : b, (order >> i / 4 * 2 & 3) * 4 + i % 4); });
}
inline __m512i join(__m256i a, __m256i b) {
  return halves<__m512i>([&](int h) { return h ? b : a; });
}
inline float reduce_max(__m512 x) {
  float top = x[0];
  for (int i = 1; i < 16; ++i) top = top > x[i] ? top : x[i];
  return top;
}
inline __m512 fraction(__m512 x) {  // It rounds down, so it stays under 1.
  return each<float>([&](int i) {
    const float rest = x[i] - std::floor(x[i]);
    return std::isinf(x[i]) ? 0 : rest == 1 ? 0x1.fffffep-1f : rest;
  });
}
inline __m512 scalef(__m512 a, __m512 x) {
  return each<float>([&](int i) -> float {
    if (std::isinf(x[i]) && a[i] != a[i]) return x[i] < 0 ? 0 : INFINITY;
    if (!std::isfinite(x[i])) return a[i] * std::exp2(x[i]);
    return std::ldexp(a[i], static_cast<int>(std::floor(std::fmin(std::fmax(x[i], -999), 999))));
  });
}
template <class From, class V>
__m512i extended(V x) {
  return (__m512i)each<int32_t>([&](int i) { return part<From>(x, i); });
}
inline __m512i madd(__m512i a, __m512i b) {
  return halves<__m512i>(
      [&](int h) { return _mm256_madd_epi16(part<__m256i>(a, h), part<__m256i>(b, h)); });
}
inline __m512i shuffle_bytes(__m512i a, __m512i b) {
  return halves<__m512i>(
      [&](int h) { return _mm256_shuffle_epi8(part<__m256i>(a, h), part<__m256i>(b, h)); });
}
inline uint64_t unequal(__m512 a, __m512 b) {
  return bits<float>([&](int i) { return a[i] != b[i]; });
}
inline uint64_t test_bytes(__m512i a, __m512i b) {
  return bits<uint8_t>([&](int i) { return part<uint8_t>(a & b, i) != 0; });
}
inline __m512i round_two(__m512 high, __m512 low) {
  return (__m512i)each<uint16_t>([&](int i) { return rounded(i < 16 ? low[i] : high[i - 16]); });
}
inline __m512 dot_pairs(__m512 sums, __m512bh a, __m512bh b) {
  return each<float>([&](int i) {
    const float odd =
        flushed(std::fma(widened(a, 2 * i + 1), widened(b, 2 * i + 1), flushed(sums[i])));
    return flushed(std::fma(widened(a, 2 * i), widened(b, 2 * i), odd));
  });
}

}  // namespace stand_in

#define _mm512_set1_ps stand_in::set1
#define _mm512_fmadd_ps stand_in::fmadd
#define _mm512_max_ps stand_in::max
#define _mm512_min_ps stand_in::min
#define _mm512_sqrt_ps stand_in::sqrt
#define _mm512_reduce_max_ps stand_in::reduce_max
#define _mm512_reduce_ps(x, down) stand_in::fraction(x)
#define _mm512_scalef_ps stand_in::scalef
#define _mm512_cvtph_ps stand_in::from_half
#define _mm512_cvtps_ph(x, nearest) stand_in::to_half(x)
#define _mm512_cvtepu16_epi32 stand_in::extended<uint16_t>
#define _mm512_cvtepi8_epi32 stand_in::extended<int8_t>
#define _mm512_cvtepi32_ps(x) __builtin_convertvector(stand_in::as<int32_t>(x), __m512)
#define _mm512_slli_epi32(x, count) (stand_in::as<uint32_t>(x) << count)
#define _mm512_madd_epi16 stand_in::madd
#define _mm512_shuffle_epi8 stand_in::shuffle_bytes
#define ANYATTN_VPDPWSSD(sums, a, b) sums += (Ints)stand_in::madd((__m512i)a, (__m512i)b)
#define _mm512_cmp_ps_mask(a, b, not_equal) stand_in::unequal(a, b)
#define _mm512_test_epi8_mask stand_in::test_bytes
#define _mm512_loadu_si512(from) stand_in::load_some<int32_t, __m512i>(0xffff, from)
#define _mm512_maskz_loadu_ps stand_in::load_some<float, __m512>
#define _mm256_maskz_loadu_epi16 stand_in::load_some<uint16_t, __m256i>
#define _mm512_mask_storeu_ps(to, lanes, x) std::memcpy(to, &x, 4 * __builtin_popcount(lanes))
#define _mm256_mask_storeu_epi16(to, lanes, x) \
  [&](__m256i y) { std::memcpy(to, &y, 2 * __builtin_popcount(lanes)); }(x)
#define _mm512_castps512_ps256(x) stand_in::half(x, 0)
#define _mm512_extractf32x8_ps stand_in::half
#define _mm512_castsi256_si512(x) stand_in::join(x, __m256i{})
#define _mm512_inserti64x4(low, high, one) stand_in::join(stand_in::part<__m256i>(low, 0), high)
#define _mm512_shuffle_ps(a, b, order) stand_in::shuffle<order>(a, b)
#define _mm512_shuffle_i32x4 stand_in::shuffle_pieces
#define _mm512_unpacklo_ps stand_in::unpack<float, 0, __m512>
#define _mm512_unpackhi_ps stand_in::unpack<float, 1, __m512>
#define _mm512_unpacklo_epi8 stand_in::unpack<uint8_t, 0>
#define _mm512_unpackhi_epi8 stand_in::unpack<uint8_t, 1>
#define _mm512_unpacklo_epi16 stand_in::unpack<uint16_t, 0>
#define _mm512_unpackhi_epi16 stand_in::unpack<uint16_t, 1>
#define _mm512_unpacklo_epi32 stand_in::unpack<uint32_t, 0>
#define _mm512_unpackhi_epi32 stand_in::unpack<uint32_t, 1>
#define _mm512_unpacklo_epi64 stand_in::unpack<uint64_t, 0>
#define _mm512_unpackhi_epi64 stand_in::unpack<uint64_t, 1>
#define _mm512_permutex2var_ps stand_in::permute<uint32_t, __m512>
#define _mm512_permutex2var_epi8 stand_in::permute<uint8_t>
#define _mm512_permutexvar_epi8(order, x) stand_in::permute<uint8_t>(x, order, x)
#define _mm512_permutexvar_epi16(order, x) stand_in::permute<uint16_t>(x, order, x)
#define _mm512_cvtne2ps_pbh stand_in::round_two
#define _mm512_dpbf16_ps stand_in::dot_pairs
