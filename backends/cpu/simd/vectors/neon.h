// The vector functions on 64-bit Arm, included in a build's namespace. kernels.h says what each is
// for.

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#include "vec.h"

ANYATTN_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
ANYATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
ANYATTN_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
ANYATTN_INLINE float max_of_lanes(Vec x) { return vmaxvq_f32(x); }

// 2^-127 has an exponent field of 0, so it comes out as 0. A NaN gets through.
ANYATTN_INLINE Vec bounded(Vec x) { return vmaxq_f32(splat(-127), x); }
ANYATTN_INLINE Vec fraction(Vec x) { return bounded(x) - (Vec)vrndmq_f32(bounded(x)); }
ANYATTN_INLINE Vec times_two_to_floor(Vec a, Vec x) {
  return a * (Vec)(((Bits)vcvtmq_s32_f32(bounded(x)) + 127) << 23);
}

ANYATTN_INLINE uint8x8_t load_shorts(const char* from) {
  return vld1_u8(reinterpret_cast<const uint8_t*>(from));
}
ANYATTN_INLINE Vec from_float16(Shorts bits) { return vcvt_f32_f16((float16x4_t)bits); }
ANYATTN_INLINE Vec load_bfloat16(const char* from) {
  return (Vec)vshll_n_u16(vreinterpret_u16_u8(load_shorts(from)), 16);
}
ANYATTN_INLINE Shorts load_signed_bytes(const char* from) {
  return (Shorts)vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))));
}
ANYATTN_INLINE Vec load_int8(const char* from) {
  return vcvtq_f32_s32(vmovl_s16((int16x4_t)load_signed_bytes(from)));
}
ANYATTN_INLINE Shorts to_float16(Vec x) { return (Shorts)vcvt_f16_f32(x); }

ANYATTN_INLINE uint64_t lanes_unequal(Vec a, Vec b) {
  return vaddvq_u32((Bits)(a != b) & Bits{1, 2, 4, 8});
}
ANYATTN_INLINE uint64_t nonzero_bytes(const char* from) {
  const uint8x8_t weights = {1, 2, 4, 8, 16, 32, 64, 128};
  uint64_t bits = 0;
  for (int first = 0; first < 64; first += 8) {
    const uint8x8_t bytes = vld1_u8(reinterpret_cast<const uint8_t*>(from + first));
    bits |= uint64_t{vaddv_u8(vand_u8(vtst_u8(bytes, bytes), weights))} << first;
  }
  return bits;
}

ANYATTN_INLINE void store_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  vst1q_f32(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

ANYATTN_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  low = vzip1q_f32(a, b);
  high = vzip2q_f32(a, b);
}

template <int size>
ANYATTN_INLINE void zip_pieces(Vec a, Vec b, Vec& low, Vec& high) {
  if constexpr (size == 2) {
    low = (Vec)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
    high = (Vec)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
  } else if constexpr (size == 4) {
    zip(a, b, low, high);
  } else {
    low = (Vec)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
    high = (Vec)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
  }
}

ANYATTN_INLINE void load_pieces(const char* const* rows, int64_t byte, Vec& first, Vec& second) {
  first = load(rows[0] + byte), second = load(rows[0] + byte + 16);
}
