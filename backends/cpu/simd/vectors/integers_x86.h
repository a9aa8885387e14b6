// What the products of integer codes share on x86. Codes are widened to 16 bits, where no product
// saturates.

typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(4 * kLanes)));

constexpr bool kNeedsDot = false;
constexpr int kFactorOfByte[] = {0, 2, 1, 3};

struct Quads {
  Ints even, odd;  // bytes
};
using QuadSums = Ints;

ANYATTN_INLINE Quads quads_of_bytes(Bits x) {
  return {(Ints)((Halves)((UnsignedHalves)x << 8) >> 8), (Ints)((Halves)x >> 8)};
}

ANYATTN_INLINE void quads_of_halves(Bits x, Quads& low, Quads& high) {
  const UnsignedHalves y = (UnsignedHalves)x;
  low = {(Ints)(y & 15), (Ints)(y >> 8 & 15)}, high = {(Ints)(y >> 4 & 15), (Ints)(y >> 12)};
}

ANYATTN_INLINE void store_factors(int16_t* to, Ints x) {
  const Shorts shorts = __builtin_convertvector(x, Shorts);
  std::memcpy(to, &shorts, sizeof shorts);
}

template <bool has_dot>
ANYATTN_INLINE void add_products(QuadSums& sums, const Quads& codes, const int16_t* factors) {
  sums = dot_shorts<has_dot>(codes.even, Ints{} + load<int32_t>(factors), sums);
  sums = dot_shorts<has_dot>(codes.odd, Ints{} + load<int32_t>(factors + 2), sums);
}

ANYATTN_INLINE Ints total_of(QuadSums sums) { return sums; }
