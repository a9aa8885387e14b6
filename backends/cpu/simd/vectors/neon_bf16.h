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

ANYATTN_INLINE Vec load_zipped_bytes(const char* a, const char* b) {
  const uint8x8x2_t zipped = vzip_u8(load_shorts(a), load_shorts(b));
  return (Vec)vcombine_u8(zipped.val[0], zipped.val[1]);
}

// Eight codes, each extended to 16 bits. Their floats' high halves are exact.
ANYATTN_INLINE Vec widen_eight_codes(int16x8_t codes) {
  const float16x8_t halves = (float16x8_t)((uint16x8_t)codes << 7 & 0xbfff);
  const Vec low = vcvt_f32_f16(vget_low_f16(halves)), high = vcvt_high_f32_f16(halves);
  return (Vec)vuzp2q_u16((uint16x8_t)low, (uint16x8_t)high);
}

ANYATTN_INLINE void widen_fp8(Vec codes, Vec& first, Vec& second) {
  first = widen_eight_codes(vmovl_s8(vget_low_s8((int8x16_t)codes)));
  second = widen_eight_codes(vmovl_high_s8((int8x16_t)codes));
}
