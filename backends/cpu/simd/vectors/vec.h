// Vectors of kLanes, with the compiler's own operators. Included once in each build's namespace.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

template <class V = Vec>
ANYATTN_INLINE V load(const void* from) {
  V x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

ANYATTN_INLINE void store(float* to, Vec x) {
  typedef Vec Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}
