// Reads and writes packed items of the caller's dtype, up to a row's very end.

// How far ahead one pass over memory fetches. The processor's own guesses stop at each page.
constexpr int64_t kBytesAhead = 2048;

// The first kLanes of `count` items, or all of them and then zeros. `count` is above 0.
template <Dtype dtype>
ANYATTN_INLINE Vec load_items(const char* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_as_float<dtype>(from);
  using Items = std::conditional_t<dtype == Dtype::kFloat32, Vec, Shorts>;
  const Items items = load_start<Items>(from, static_cast<int>(count) * item_size(dtype));
  return load_as_float<dtype>(reinterpret_cast<const char*>(&items));
}

template <Dtype dtype>
ANYATTN_INLINE void store_items(char* to, Vec x, int64_t count) {
  const auto items = [&] {
    if constexpr (dtype == Dtype::kFloat32) return x;
    if constexpr (dtype == Dtype::kFloat16) return to_float16(x);
    if constexpr (dtype == Dtype::kBFloat16) return to_bfloat16(x);
  }();
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(to, &items, sizeof items);
  } else {
    store_start(to, items, static_cast<int>(count) * item_size(dtype));
  }
}

ANYATTN_INLINE char* bytes_of(float* x) { return reinterpret_cast<char*>(x); }

template <Dtype from_dtype, Dtype to_dtype>
ANYATTN_INLINE void copy_items(const char* from, int64_t count, char* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec x = load_items<from_dtype>(from + i * item_size(from_dtype), count - i);
    store_items<to_dtype>(to + i * item_size(to_dtype), x, count - i);
  }
}

// Neither of these touches anything past `count`.
__attribute__((noinline)) inline void widen(Dtype dtype, const char* from, int64_t count,
                                            float* to) {
  with_dtype(dtype,
             [&](auto d) { copy_items<d.value, Dtype::kFloat32>(from, count, bytes_of(to)); });
}

__attribute__((noinline)) inline void narrow(float* from, int64_t count, Dtype dtype, char* to) {
  with_dtype(dtype,
             [&](auto d) { copy_items<Dtype::kFloat32, d.value>(bytes_of(from), count, to); });
}

__attribute__((noinline)) inline const char* gather(const char* from, int64_t stride, int size,
                                                    int64_t count, char* to) {
  if (size == 4) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * 4, from + i * stride, 4);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * 2, from + i * stride, 2);
  }
  return to;
}

// `count` items along the view's last axis: in place if they are packed, and else in `spare`.
ANYATTN_INLINE const char* packed(const View& view, const char* from, int64_t count, float* spare) {
  const int size = item_size(view.dtype);
  if (view.strides[3] == size) return from;
  return gather(from, view.strides[3], size, count, bytes_of(spare));
}

// A row's place along a view's first three axes. Stepping saves the divisions.
struct RowIndex {
  const int64_t* shape;
  int64_t a, b, c;

  RowIndex(const int64_t* shape, int64_t row)
      : shape(shape),
        a(row / shape[2] / shape[1]),
        b(row / shape[2] % shape[1]),
        c(row % shape[2]) {}

  char* in(const View& view, int64_t item = 0) const { return view.at(a, b, c, item); }
  void step() {
    if (++c < shape[2]) return;
    c = 0;
    if (++b == shape[1]) b = 0, ++a;
  }
};
