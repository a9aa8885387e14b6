// Pooling, for a band of output rows at a time: down the windows' columns into scratch, and then
// along each row of that.
template <bool is_maximum>
class PoolBand {
 public:
  PoolBand(const Pool& p, float* scratch) : p_(p), columns_(scratch) {
    std::fill_n(columns_, p.scratch_floats(), kIdentity);  // The padding stays so.
  }

  // `bands` are numbered within each plane, and then by plane.
  void run(int64_t first_band, int64_t bands) const {
    const int64_t shape[] = {p_.shape[0], p_.shape[1], p_.bands()};
    for (RowIndex band(shape, first_band); bands; --bands, band.step()) {
      const int64_t first = band.c * p_.band_rows, rows = std::min(p_.band_rows, p_.out[0] - first);
      with_dtype(p_.x.dtype, [&](auto dtype) {
        for (int64_t r = 0; r < rows; ++r)
          down<dtype.value>(band, first + r, columns_ + r * p_.pitch() + p_.padding[1]);
        for (int64_t r = 0; r < rows; ++r) {
          char* const y = p_.y.at(band.a, band.b, first + r);
          for (int64_t j = 0; j < p_.out[1]; j += kLanes) {
            const Vec pooled = across(columns_ + r * p_.pitch(), first + r, j);
            store_items<dtype.value>(y + j * item_size(dtype), pooled, p_.out[1] - j);
          }
        }
      });
    }
  }

 private:
  static constexpr float kIdentity = is_maximum ? -INFINITY : 0;

  static ANYATTN_INLINE Vec join(Vec a, Vec b) {
    return is_maximum ? functions::maximum(a, b) : a + b;
  }

  // The rows of x that an output row covers, as the first and a count.
  std::pair<int64_t, int64_t> covered(int64_t row) const {
    const int64_t top = row * p_.stride[0] - p_.padding[0], first = std::max<int64_t>(top, 0);
    return {first, std::min(top + p_.kernel[0], p_.shape[2]) - first};
  }

  template <Dtype dtype>
  ANYATTN_INLINE void down(const RowIndex& plane, int64_t row, float* to) const {
    const auto [first, rows] = covered(row);
    const int64_t width = p_.shape[3], step = p_.x.strides[2];
    const char* x = p_.x.at(plane.a, plane.b, first);
    // A few rows at a time, so that a tall window still reads memory in order.
    for (int64_t r = 0; r < rows; r += 4)
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec joined = r ? load(to + i) : splat(kIdentity);
        for (int64_t each = r; each < std::min(rows, r + 4); ++each)
          joined =
              join(joined, load_items<dtype>(x + each * step + i * item_size(dtype), width - i));
        store_items<Dtype::kFloat32>(bytes_of(to + i), joined, width - i);
      }
  }

  // The outputs of a row from `first` on.
  Vec across(const float* columns, int64_t row, int64_t first) const {
    const int64_t size = p_.kernel[1], stride = p_.stride[1];
    const int64_t count = std::min<int64_t>(kLanes, p_.out[1] - first);
    columns += first * stride;
    Vec joined = splat(kIdentity);
    if (stride > 2 || 4 * count <= std::min<int64_t>(size, kLanes)) {
      for (int lane = 0; lane < count; ++lane)
        joined = lane_numbers() == lane ? splat(one_window(columns + lane * stride)) : joined;
    } else {
      for (int64_t tap = 0; tap < size; ++tap) {
        Vec pixels = load(columns + tap), others;
        if (stride == 2) unzip(pixels, load(columns + tap + kLanes), pixels, others);
        joined = join(joined, pixels);
      }
    }
    return is_maximum ? joined : joined / pixels_counted(row, first);
  }

  ANYATTN_INLINE float one_window(const float* columns) const {
    Vec joined = splat(kIdentity);
    for (int32_t i = 0, size = p_.kernel[1]; i < size; i += kLanes)
      joined = lane_numbers() < size - i ? join(joined, load(columns + i)) : joined;
    if (!is_maximum) return sum_of_lanes(joined);
    return lanes_unequal(joined, joined) ? NAN : max_of_lanes(joined);
  }

  ANYATTN_INLINE Vec pixels_counted(int64_t row, int64_t first) const {
    if (p_.counts_padding) return splat(static_cast<float>(p_.kernel[0] * p_.kernel[1]));
    const int32_t stride = p_.stride[1], size = p_.kernel[1], width = p_.shape[3];
    const Ints left =
        lane_numbers() * stride + static_cast<int32_t>(first * stride - p_.padding[1]);
    const Ints inside =
        (left + size < width ? left + size : Ints{} + width) - (left > 0 ? left : Ints{});
    return __builtin_convertvector(inside, Vec) * static_cast<float>(covered(row).second);
  }

  const Pool& p_;
  float* const columns_;  // [row of the band][pitch]
};

inline void run_pool(const Pool& p, int64_t first, int64_t stop, float* scratch) {
  if (p.is_maximum) return PoolBand<true>(p, scratch).run(first, stop - first);
  PoolBand<false>(p, scratch).run(first, stop - first);
}
