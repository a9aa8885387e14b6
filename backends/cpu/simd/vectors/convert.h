// Between the caller's dtypes and strides and the packed float32 that kernels compute in.

// Calls f with a float dtype of up to 32 bits as a compile-time constant.
template <class F>
ANYATTN_INLINE void with_dtype(Dtype dtype, F f) {
  if (dtype == Dtype::kFloat16) return f(std::integral_constant<Dtype, Dtype::kFloat16>{});
  if (dtype == Dtype::kBFloat16) return f(std::integral_constant<Dtype, Dtype::kBFloat16>{});
  f(std::integral_constant<Dtype, Dtype::kFloat32>{});
}

// Likewise for a dtype of K or V, which may be 8-bit codes.
template <class F>
ANYATTN_INLINE void with_stored_dtype(Dtype dtype, F f) {
  if (dtype == Dtype::kInt8) return f(std::integral_constant<Dtype, Dtype::kInt8>{});
  if (dtype == Dtype::kFloat8) return f(std::integral_constant<Dtype, Dtype::kFloat8>{});
  with_dtype(dtype, f);
}

template <Dtype dtype>
ANYATTN_INLINE Vec load_as_float(const char* from) {
  if constexpr (dtype == Dtype::kFloat16) return from_float16(load<Shorts>(from));
  if constexpr (dtype == Dtype::kBFloat16) return load_bfloat16(from);
  if constexpr (dtype == Dtype::kFloat32) return load(from);
  if constexpr (dtype == Dtype::kInt8) return load_int8(from);
  // Moved into float16's fields, e4m3 reads as 1/256 of its value, subnormals included.
  if constexpr (dtype == Dtype::kFloat8) return from_float16(load_signed_bytes(from) << 7 & 0xbfff);
}

// Rounds to nearest even. NaN is set apart, since the carry could turn it into something else.
ANYATTN_INLINE Shorts to_bfloat16(Vec x) {
  const Bits bits = (Bits)x, rounded = bits + 0x7fffu + (bits >> 16 & 1u);
  return __builtin_convertvector((x == x ? rounded : bits | 0x400000u) >> 16, Shorts);
}

// Reads `count` items, `stride` bytes apart, and pads them with zeros to whole vectors.
template <Dtype dtype>
ANYATTN_INLINE void widen_items(const char* from, int64_t stride, int64_t count, float* to) {
  constexpr int size = item_size(dtype);
  int64_t i = 0;
  if (stride == size)
    for (; i + kLanes <= count; i += kLanes) store(to + i, load_as_float<dtype>(from + i * size));
  for (; i < count; i += kLanes) {
    char items[kLanes * size] = {};
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane)
      std::memcpy(items + lane * size, from + (i + lane) * stride, size);
    store(to + i, load_as_float<dtype>(items));
  }
}

// `widen_items` for int4, whose padding is finite but not zeros.
inline void widen_four_bits(const char* from, int64_t stride, int64_t count, float* to) {
  const int64_t bytes = items_of(Dtype::kInt4, count);
  for (int64_t i = 0; i < bytes; i += kLanes) {
    char items[kLanes] = {};
    const bool is_whole = stride == 1 && i + kLanes <= bytes;
    for (int lane = 0; !is_whole && lane < kLanes && i + lane < bytes; ++lane)
      items[lane] = from[(i + lane) * stride];
    const Ints pairs = __builtin_convertvector(load_int8(is_whole ? from + i : items), Ints);
    Vec first, second;
    zip(__builtin_convertvector(pairs & 15, Vec), __builtin_convertvector(pairs >> 4 & 15, Vec),
        first, second);
    store(to + 2 * i, first - kInt4Middle);
    if (2 * i + kLanes < count) store(to + 2 * i + kLanes, second - kInt4Middle);
  }
}

// Only a bias can be float64. Finite values stay finite: -inf would hide a key.
inline void narrow_doubles(const char* from, int64_t stride, int64_t count, float* to) {
  for (int64_t i = 0; i < round_up(count, kLanes); ++i) {
    const double x = i < count ? load<double>(from + i * stride) : 0;
    to[i] = static_cast<float>(std::isinf(x) ? x : std::clamp<double>(x, -FLT_MAX, FLT_MAX));
  }
}

// Reads `count` items along the view's last axis, starting at `from`.
inline void read_row(const View& view, const char* from, int64_t count, float* to) {
  const int64_t stride = view.strides[3];
  if (view.dtype == Dtype::kFloat64) return narrow_doubles(from, stride, count, to);
  with_dtype(view.dtype, [&](auto dtype) { widen_items<dtype.value>(from, stride, count, to); });
}

// Writes `factor` times `count` floats, which need no padding, as packed items.
template <Dtype dtype>
inline void write_scaled(const float* from, float factor, int64_t count, char* to) {
  constexpr int size = item_size(dtype);
  const auto write = [&](Vec x, char* target, size_t items) {
    if constexpr (dtype == Dtype::kFloat32) {
      std::memcpy(target, &x, items * size);
    } else {
      const Shorts rounded = dtype == Dtype::kFloat16 ? to_float16(x) : to_bfloat16(x);
      std::memcpy(target, &rounded, items * size);
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(load(from + i) * factor, to + i * size, kLanes);
  if (i == count) return;
  Vec rest = {};
  std::memcpy(&rest, from + i, (count - i) * sizeof(float));
  write(rest * factor, to + i * size, count - i);
}
