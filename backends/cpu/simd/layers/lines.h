// Reductions along an axis, written once for a row and for kLanes columns side by side.

// Vectors of float32, `step` bytes apart. Results go to `to`, which may be `from`.
struct Line {
  const char* from;
  char* to;
  int64_t items, step;
  bool is_row;  // The axis runs along the lanes too, and the last vector may have spare lanes.
  uintptr_t next = 0, next_step = 0;  // what to fetch meanwhile

  int64_t vectors() const { return is_row ? ceil_div(items, kLanes) : items; }
  ANYATTN_INLINE Vec operator[](int64_t i) const { return load(from + i * step); }
  ANYATTN_INLINE void set(int64_t i, Vec x) const { std::memcpy(to + i * step, &x, sizeof x); }
  ANYATTN_INLINE void fetch_next(int64_t i) const { fetch(next + i * next_step); }

  // Only a row that was copied to scratch has any.
  ANYATTN_INLINE void fill_spare_lanes(Vec fill) const {
    const int used = items % kLanes;
    if (is_row && used) set(items / kLanes, lane_numbers() < used ? (*this)[items / kLanes] : fill);
  }

  ANYATTN_INLINE Vec total_of(Vec x) const { return is_row ? splat(sum_of_lanes(x)) : x; }

  // The sum of term(i) over the vectors. Blocks are added in double, so that it doesn't drift.
  // Cheap terms are added four at a time, or each would wait for the sum before it.
  template <bool is_cheap = false, class F>
  ANYATTN_INLINE Vec sum(F term) const {
    typedef double Doubles __attribute__((vector_size(8 * kLanes)));
    constexpr int64_t kBlock = 64;
    const int64_t count = vectors();
    Doubles total = {};
    for (int64_t i = 0; i < count;) {
      const int64_t stop = std::min(count, i + kBlock);
      Vec block = {};
      if constexpr (is_cheap)
        for (; i + 4 <= stop; i += 4)
          block += (term(i) + term(i + 1)) + (term(i + 2) + term(i + 3));
      for (; i < stop; ++i) block += term(i);
      if (count <= kBlock) return total_of(block);
      total += __builtin_convertvector(block, Doubles);
    }
    return total_of(__builtin_convertvector(total, Vec));
  }

  // It may miss a NaN.
  ANYATTN_INLINE Vec highest() const {
    fill_spare_lanes(splat(-INFINITY));
    Vec top = (*this)[0];
    for (int64_t i = 1; i < vectors(); ++i) top = max(top, (*this)[i]);
    return is_row ? splat(max_of_lanes(top)) : top;
  }
};

// Those of the entries times `scale`, which is a power of two. The mean is `mean + rest`.
struct Moments {
  Vec scale, mean, rest, variance;

  ANYATTN_INLINE Vec centred(Vec x) const { return fma(x, scale, -mean) - rest; }
};

// For entries whose squares leave float32's range, or whose mean is large beside their spread.
__attribute__((noinline)) inline Moments careful_moments(const Line& line, bool is_centred) {
  const auto used = [&](int64_t i, Vec x) {
    const int64_t lanes = line.is_row ? std::min<int64_t>(line.items - i * kLanes, kLanes) : kLanes;
    return lane_numbers() < static_cast<int>(lanes) ? x : Vec{};
  };
  Vec top = splat(FLT_MIN);
  for (int64_t i = 0; i < line.vectors(); ++i) top = max(top, used(i, abs(line[i])));
  if (line.is_row) top = splat(max_of_lanes(top));
  top = top < 0x1p126f ? top : splat(0x1p126f);
  Moments found{(Vec)(0x7f000000u - ((Bits)top & 0x7f800000u)), Vec{}, Vec{}, Vec{}};
  const auto mean_of = [&](bool squares) {
    const auto term = [&](int64_t i) {
      const Vec x = used(i, found.centred(line[i]));
      return squares ? x * x : x;
    };
    return line.sum<true>(term) / static_cast<float>(line.items);
  };
  if (is_centred) found.mean = mean_of(false), found.rest = mean_of(false);
  found.variance = mean_of(true);
  return found;
}

inline Moments moments(const Line line, bool is_centred = true) {
  const float count = static_cast<float>(line.items);
  Vec mean = {};
  if (is_centred) {
    line.fill_spare_lanes(mean);
    mean = line.sum<true>([&](int64_t i) { return line[i]; }) / count;
  }
  line.fill_spare_lanes(mean);
  const Vec variance =
      line.sum<true>([&](int64_t i) { return (line[i] - mean) * (line[i] - mean); }) / count;
  const Ints will_do = (variance > 1e-28f) & (variance < 1e37f) & (mean * mean < 16.f * variance);
  if (lanes_unequal((Vec)~will_do, Vec{})) return careful_moments(line, is_centred);
  return {splat(1), mean, Vec{}, variance};
}

inline void softmax(const Line line) {
  const Vec top = line.highest();
  const Vec factor = 1.f / line.sum([&](int64_t i) {
    line.fetch_next(i);
    const Vec weight = bounded_exp(line[i] - top);
    line.set(i, weight);
    return weight;
  });
  for (int64_t i = 0; i < line.vectors(); ++i) line.set(i, load(line.to + i * line.step) * factor);
}

// Leaving the maximum's own 1 out of the sum keeps a result such as -1e-13 accurate.
inline void log_softmax(const Line line) {
  const Vec top = line.highest();
  Vec ties = {};
  const Vec others = line.sum([&](int64_t i) {
    line.fetch_next(i);
    const Vec shifted = line[i] - top;
    line.set(i, shifted);
    ties = shifted == 0.f ? ties + 1.f : ties;
    return shifted == 0.f ? Vec{} : bounded_exp(shifted);
  });
  const Vec log_sum = functions::log1p(others + (line.total_of(ties) - 1.f), Vec{});
  for (int64_t i = 0; i < line.vectors(); ++i) line.set(i, load(line.to + i * line.step) - log_sum);
}

// Along axis 2, for the columns from `first` on, which are copied to scratch.
inline void run_columns(const RowOp& p, int64_t outer, int64_t first, int64_t width,
                        float* scratch) {
  const int64_t a = outer / p.shape[1], b = outer % p.shape[1], items = p.shape[2];
  const int64_t count = std::min(width, p.shape[3] - first), pitch = RowOp::pitch(width);
  const auto fetch_ahead = [&](const View& view, int64_t i) {
    const uintptr_t ahead =
        reinterpret_cast<uintptr_t>(view.at(a, b, i, first)) + 8 * view.strides[2];
    for (int64_t byte = 0; byte < count * item_size(view.dtype); byte += 64) fetch(ahead + byte);
  };
  for (int64_t i = 0; i < items; ++i) {
    fetch_ahead(p.x, i);
    read_row(p.x, p.x.at(a, b, i, first), count, scratch + i * pitch);
  }
  for (int64_t column = 0; column < count; column += kLanes) {
    char* const data = bytes_of(scratch + column);
    const Line line{data, data, items, pitch * 4, false, reinterpret_cast<uintptr_t>(data)};
    if (p.kind == RowOp::kMoments) {
      const Moments found = moments(line);
      const Vec fields[] = {found.scale, found.mean, found.rest, found.variance};
      for (int i = 0; i < RowOp::kMomentFields; ++i)
        store_items<Dtype::kFloat32>(p.y.at(a, b, i, first + column), fields[i], count - column);
    } else {
      p.kind == RowOp::kSoftmax ? softmax(line) : log_softmax(line);
    }
  }
  for (int64_t i = 0; i < items && p.kind != RowOp::kMoments; ++i) {
    fetch_ahead(p.y, i);
    narrow(scratch + i * pitch, count, p.y.dtype, p.y.at(a, b, i, first));
  }
}
