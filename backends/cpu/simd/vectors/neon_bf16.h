// The functions on pairs of bfloat16, on Arm's BF16 extension. Included after neon.h, in a target
// with that extension. pair_kernels.h says what each is for.
//
// Its instructions are written out, since some compilers offer their intrinsics only if the whole
// file may use them.

ANYATTN_INLINE Vec dot_pairs(Vec a, Vec b, Vec sums) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

ANYATTN_INLINE Vec round_in_order(Vec a, Vec b) {
  Vec rounded;
  asm("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(rounded) : "w"(a), "w"(b));
  return rounded;
}
ANYATTN_INLINE Vec round_to_pairs(Vec a, Vec b) {
  return round_in_order(vzip1q_f32(a, b), vzip2q_f32(a, b));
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

ANYATTN_INLINE Vec load_zipped_bytes(const char* a, const char* b) {
  const uint8x8x2_t zipped = vzip_u8(load_shorts(a), load_shorts(b));
  return (Vec)vcombine_u8(zipped.val[0], zipped.val[1]);
}

// Eight codes, each extended to 16 bits. Their floats' high halves are exact.
template <Dtype dtype>
ANYATTN_INLINE Vec widen_eight_codes(int16x8_t codes) {
  Vec low, high;
  if constexpr (dtype == Dtype::kInt8) {
    low = vcvtq_f32_s32(vmovl_s16(vget_low_s16(codes))),
    high = vcvtq_f32_s32(vmovl_high_s16(codes));
  } else {
    const float16x8_t halves = (float16x8_t)((uint16x8_t)codes << 7 & 0xbfff);
    low = vcvt_f32_f16(vget_low_f16(halves)), high = vcvt_high_f32_f16(halves);
  }
  return (Vec)vuzp2q_u16((uint16x8_t)low, (uint16x8_t)high);
}

template <Dtype dtype>
ANYATTN_INLINE void widen_codes(Vec codes, Vec& first, Vec& second) {
  first = widen_eight_codes<dtype>(vmovl_s8(vget_low_s8((int8x16_t)codes)));
  second = widen_eight_codes<dtype>(vmovl_high_s8((int8x16_t)codes));
}
