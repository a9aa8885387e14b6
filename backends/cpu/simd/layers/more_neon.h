// The vector functions on 64-bit Arm that only the layers need. layer_kernels.h lists them.

ANYATTN_INLINE Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
ANYATTN_INLINE Vec square_root(Vec x) { return vsqrtq_f32(x); }
ANYATTN_INLINE void unzip(Vec a, Vec b, Vec& even, Vec& odd) {
  even = vuzp1q_f32(a, b);
  odd = vuzp2q_f32(a, b);
}

template <class V>
ANYATTN_INLINE V load_start(const char* from, int bytes) {
  V x = {};
  std::memcpy(&x, from, bytes);
  return x;
}
template <class V>
ANYATTN_INLINE void store_start(char* to, V x, int bytes) {
  std::memcpy(to, &x, bytes);
}
