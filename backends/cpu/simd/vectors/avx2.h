// The vector functions on AVX2, included in a build's namespace. kernels.h says what each is for.

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#include "vec.h"

ANYATTN_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
ANYATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ANYATTN_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
ANYATTN_INLINE float max_of_lanes(Vec x) {
  x = max(x, _mm256_permute2f128_ps(x, x, 1));
  x = max(x, _mm256_permute_ps(x, 0x4e));
  return max(x, _mm256_permute_ps(x, 0xb1))[0];
}

// 2^-127 has an exponent field of 0, so it comes out as 0. A NaN, as second operand, gets through.
ANYATTN_INLINE Vec bounded(Vec x) { return _mm256_max_ps(splat(-127), x); }
ANYATTN_INLINE Vec fraction(Vec x) { return bounded(x) - _mm256_floor_ps(bounded(x)); }
ANYATTN_INLINE Vec times_two_to_floor(Vec a, Vec x) {
  return a * (Vec)(((Bits)_mm256_cvtps_epi32(_mm256_floor_ps(bounded(x))) + 127) << 23);
}

ANYATTN_INLINE __m128i load_shorts(const char* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
ANYATTN_INLINE Vec from_float16(Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
ANYATTN_INLINE Vec load_bfloat16(const char* from) {
  return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_shorts(from)), 16);
}
ANYATTN_INLINE __m128i load_bytes(const char* from) {
  return _mm_cvtsi64_si128(load<int64_t>(from));
}
ANYATTN_INLINE Vec load_int8(const char* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(from)));
}
ANYATTN_INLINE Shorts load_signed_bytes(const char* from) {
  return (Shorts)_mm_cvtepi8_epi16(load_bytes(from));
}
ANYATTN_INLINE Shorts to_float16(Vec x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

ANYATTN_INLINE uint64_t lanes_unequal(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ));
}
ANYATTN_INLINE uint64_t nonzero_bytes(const char* from) {
  uint64_t zeros = 0;
  for (int first = 0; first < 64; first += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + first));
    const uint32_t half = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256()));
    zeros |= uint64_t{half} << first;
  }
  return ~zeros;
}

ANYATTN_INLINE void store_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  const Vec quads = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  _mm_storeu_ps(to, _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1));
}

ANYATTN_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  const Vec even = _mm256_unpacklo_ps(a, b), odd = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(even, odd, 0x20);
  high = _mm256_permute2f128_ps(even, odd, 0x31);
}

template <int size>
ANYATTN_INLINE void zip_pieces(Vec a, Vec b, Vec& low, Vec& high) {
  const __m256i x = (__m256i)a, y = (__m256i)b;
  if (size == 2) low = (Vec)_mm256_unpacklo_epi16(x, y), high = (Vec)_mm256_unpackhi_epi16(x, y);
  if (size == 4) low = (Vec)_mm256_unpacklo_epi32(x, y), high = (Vec)_mm256_unpackhi_epi32(x, y);
  if (size == 8) low = (Vec)_mm256_unpacklo_epi64(x, y), high = (Vec)_mm256_unpackhi_epi64(x, y);
}

ANYATTN_INLINE void load_pieces(const char* const* rows, int64_t byte, Vec& first, Vec& second) {
  first = (Vec)_mm256_set_m128i(load_shorts(rows[4] + byte), load_shorts(rows[0] + byte));
  second =
      (Vec)_mm256_set_m128i(load_shorts(rows[4] + byte + 16), load_shorts(rows[0] + byte + 16));
}
