// The form in which the kernels for many rows multiply: here, two bfloat16 a lane. float_terms.h
// says what each function is for.
//
// An operand across rows has rows 2i and 2i + 1 in the lanes of its row i. Q, K and V are used as
// they are, so scores are exact but for their float32 sums. Weights are rounded to bfloat16.
struct Terms {
  static constexpr int kPerLane = 2;
  static constexpr bool kScalesQueries = false;  // That would round them.

  static bool takes(const Problem& p) {
    return p.q.dtype == Dtype::kBFloat16 && p.k.dtype == Dtype::kBFloat16;
  }

  static ANYATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) { return dot_pairs(a, b, sums); }

  static void pack_along(const View& view, Tokens from, int count, int64_t dim, float* to,
                         int64_t stride) {
    const int64_t item_stride = view.strides[3];
    for (int j = 0; j < count; ++j, to += stride) {
      const char* const row = from[j];
      int64_t d = 0;
      if (item_stride == 2)
        for (; d + 2 * kLanes <= dim; d += 2 * kLanes) store(to + d / 2, load(row + 2 * d));
      for (; d < dim; d += kLanes) {
        const Shorts items = load_items(row, item_stride, d, dim);
        std::memcpy(to + d / 2, &items, sizeof items);
      }
    }
  }

  static void pack_across(const View& view, Tokens from, int count, int64_t dim, float* to,
                          int64_t stride) {
    const int64_t item_stride = view.strides[3];
    for (int j = 0; j < count; j += 2, to += stride) {
      const char *const even = from[j], *const odd = j + 1 < count ? from[j + 1] : nullptr;
      for (int64_t d = 0; d < dim; d += kLanes) {
        const Shorts a = load_items(even, item_stride, d, dim);
        const Shorts b = odd ? load_items(odd, item_stride, d, dim) : Shorts{};
        store(to + d, (Vec)((Bits)widened(a) >> 16 | (Bits)widened(b)));
      }
    }
  }

  static ANYATTN_INLINE Vec finite(Vec x) {
    typedef uint16_t Items __attribute__((vector_size(sizeof(Vec))));
    return (Vec)((Items)x & (Items)(((Items)x & 0x7f80) != 0x7f80));
  }

  // The first `count` floats of each key's row.
  static const float* along(const float* from, KeySpan keys, int count, int64_t stride, float* to) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Ints first = lane_numbers() < count - i, second = lane_numbers() < count - i - kLanes;
      const int64_t next = i + kLanes < count ? kLanes : 0;
      for (int64_t row = keys.first * stride; row < keys.stop * stride; row += stride)
        store(to + row + i / 2, round_in_order((Vec)(load<Ints>(from + row + i) & first),
                                               (Vec)(load<Ints>(from + row + i + next) & second)));
    }
    return to;
  }

  // Rows `first` to `stop`, and `width` floats of each. `to` may be `from`.
  static ANYATTN_INLINE const float* across(const float* from, int first, int stop, int64_t width,
                                            int64_t stride, float* to) {
    for (int j = first & -2; j < stop; j += 2)
      for (int64_t i = 0; i < width; i += kLanes) {
        const float* even = from + j * stride + i;
        store(to + j / 2 * stride + i, round_to_pairs(j >= first ? load(even) : Vec{},
                                                      j + 1 < stop ? load(even + stride) : Vec{}));
      }
    return to;
  }

  template <class F>
  static ANYATTN_INLINE Bits kept(int64_t index, F keeps) {
    return (keeps(2 * index) & 0xffffu) | (keeps(2 * index + 1) & 0xffff0000u);
  }

 private:
  // kLanes items from `first` on, with zeros past `count`.
  static ANYATTN_INLINE Shorts load_items(const char* row, int64_t stride, int64_t first,
                                          int64_t count) {
    if (stride == 2 && first + kLanes <= count) return load<Shorts>(row + 2 * first);
    uint16_t items[kLanes] = {};
    for (int64_t i = first; i < std::min(first + kLanes, count); ++i)
      items[i - first] = load<uint16_t>(row + i * stride);
    return load<Shorts>(items);
  }

  static ANYATTN_INLINE Vec widened(Shorts items) {
    return load_bfloat16(reinterpret_cast<const char*>(&items));
  }
};
