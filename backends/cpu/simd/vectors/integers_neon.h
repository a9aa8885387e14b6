// The products of integer codes on Arm's SDOT. decode_integer_products.h says what each is for.
// A factor is two signed bytes, and each has sums of its own.

constexpr bool kHasBothKinds = false, kNeedsDot = true;
constexpr int kFactorOfByte[] = {0, 1, 2, 3};

using Quads = Bits;
struct QuadSums {
  Ints low, high;
};

ANYATTN_INLINE Quads quads_of_bytes(Bits x) { return x; }

ANYATTN_INLINE void quads_of_halves(Bits x, Quads& low, Quads& high) {
  low = x & 0x0f0f0f0fu, high = (Bits)((uint8x16_t)x >> 4);
}

ANYATTN_INLINE Bits load_columns(const char* const (&rows)[4], int64_t byte) {
  const auto word = [&](int i) { return load<uint32_t>(rows[i] + byte); };
  const Bits words = {word(0), word(1), word(2), word(3)};
  const uint8x16_t order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Bits)vqtbl1q_u8((uint8x16_t)words, order);
}

ANYATTN_INLINE void store_factors(int16_t* to, Ints x) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32((x + 128) >> 8)));
  std::memcpy(to, &bytes, sizeof bytes);
}

// The instruction is written out, so that the rest of this build runs on processors without it.
ANYATTN_INLINE void add_dots(Ints& sums, Quads codes, const int16_t* factors) {
  const Ints repeated = Ints{} + load<int32_t>(factors);
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(codes), "w"(repeated));
}

template <bool>
ANYATTN_INLINE void add_products(QuadSums& sums, const Quads& codes, const int16_t* factors) {
  add_dots(sums.low, codes, factors), add_dots(sums.high, codes, factors + 2);
}

ANYATTN_INLINE Ints total_of(QuadSums sums) {
  return (Ints)((Bits)sums.low + ((Bits)sums.high << 8));
}
