// Flash attention for a few rows, where the time goes into reading K and V. The head dimension
// lies along the vector lanes. Each key and value is read from memory once, in place and in its
// own dtype, for all the rows.
class Decode {
 public:
  static constexpr int kMaxRows = 12;

  Decode(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        head_dim_(round_up(p.head_dim, kLanes)),
        value_dim_(round_up(p.value_dim, kLanes)),
        queries_(scratch.take(task.rows * head_dim_)),
        weighted_(scratch.take(task.rows * value_dim_)),
        scores_(scratch.take(task.rows * kTileKeys)),
        bias_(scratch.take(task.rows * kTileKeys)),
        packed_(scratch.take(in_place(p.k, p.head_dim) && in_place(p.v, p.value_dim)
                                 ? 0
                                 : kTileKeys * std::max(head_dim_, value_dim_))) {}

  void run(Pulse& pulse) {
    Row row(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row) {
      read_query(row, queries_ + r * head_dim_);
      peaks_[r] = kLowestPeak;
      totals_[r] = Vec{};
    }
    std::memset(weighted_, 0, task_.rows * value_dim_ * sizeof(float));

    for (Tile tile = tile_at(p_, task_, task_.first_key); tile.count && !pulse.stopped();) {
      const Tile next = tile_at(p_, task_, tile.stop());
      attend_tile(tile, next.count ? next : tile);
      tile = next;
    }

    Row result(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++result)
      finish_row(task_, r, result, peaks_[r], sum_of_lanes(totals_[r]), weighted_ + r * value_dim_);
  }

 private:
  // Register tiles: kRows by 4 keys for scores, and kRows by up to kColumns vectors for values.
  static constexpr int kRows = kRegisters == 32 ? 4 : 2;
  static constexpr int kColumns = 4;

  // A tile of K or V in whole vectors. What lies `ahead` bytes on is fetched as it is read.
  struct Operand {
    Dtype dtype;
    const char* data;
    int64_t stride;
    uintptr_t ahead;
  };

  static bool in_place(const View& view, int64_t dim) {
    return view.strides[3] == item_size(view.dtype) && dim % kLanes == 0;
  }

  Operand operand(const View& view, int64_t dim, const char* data, int count, const char* next) {
    if (in_place(view, dim))
      return {view.dtype, data, view.strides[2], static_cast<uintptr_t>(next - data)};
    const int64_t stride = round_up(dim, kLanes);
    pack_tile(view, data, count, dim, packed_, stride);
    return {Dtype::kFloat32, reinterpret_cast<const char*>(packed_), stride * 4, 0};
  }

  template <Dtype dtype>
  static ANYATTN_INLINE Vec read(const char* from, uintptr_t ahead) {
    // Integers, since the next tile may be shorter and the address outside the array.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead), 0, 2);
    return load_as_float<dtype>(from);
  }

  void attend_tile(const Tile& tile, const Tile& next) {
    uint64_t seen[kMaxRows], visible = 0;
    Row row(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row)
      visible |= seen[r] = visible_keys(row, tile, bias_ + r * kTileKeys);
    if (!visible) return;
    const KeySpan keys(visible);

    const Operand k = operand(p_.k, p_.head_dim, tile.k, tile.count, next.k);
    with_dtype(k.dtype, [&](auto dtype) { score<dtype.value>(k, keys); });
    Row scored(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++scored) exponentiate(r, scored, tile, keys, seen[r]);
    const Operand v = operand(p_.v, p_.value_dim, tile.v, tile.count, next.v);
    with_dtype(v.dtype, [&](auto dtype) { add_values<dtype.value>(v, keys); });
  }

  template <Dtype dtype>
  void score(const Operand& k, KeySpan keys) {
    for (int j = keys.first / 4 * 4; j < keys.stop; j += 4) {
      const char* four[4];  // Past the end, the last key stands in. Those scores get hidden.
      for (int i = 0; i < 4; ++i) four[i] = k.data + std::min(j + i, keys.stop - 1) * k.stride;
      for (int r = 0; r < task_.rows; r += kRows)
        with_constant<kRows>(task_.rows - r, [&](auto rows) {
          score_four<dtype, rows.value>(four, k.ahead, r, j);
        });
    }
  }

  template <Dtype dtype, int R>
  ANYATTN_INLINE void score_four(const char* const* keys, uintptr_t ahead, int first_row, int j) {
    const float* queries = queries_ + first_row * head_dim_;
    Vec sums[R][4] = {};
    for (int64_t d = 0; d < head_dim_; d += kLanes) {
      Vec query[R];
      ANYATTN_UNROLL for (int r = 0; r < R; ++r) query[r] = load(queries + r * head_dim_ + d);
      ANYATTN_UNROLL for (int i = 0; i < 4; ++i) {
        const Vec key = read<dtype>(keys[i] + d * item_size(dtype), ahead);
        ANYATTN_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = fma(query[r], key, sums[r][i]);
      }
    }
    float* scores = scores_ + first_row * kTileKeys + j;
    ANYATTN_UNROLL for (int r = 0; r < R; ++r)
      store_sums(scores + r * kTileKeys, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
  }

  // Turns one row's scores into weights, and sets what its earlier sums must be multiplied by.
  void exponentiate(int r, const Row& row, const Tile& tile, KeySpan keys, uint64_t seen) {
    float* scores = scores_ + r * kTileKeys;
    const int first = keys.first / kLanes * kLanes;
    Vec top = splat(peaks_[r]);
    for (int j = first; j < keys.stop; j += kLanes) {
      Vec s = load(scores + j);
      if (p_.softcap) s = soft_capped(s, p_.softcap);
      if (!p_.slopes.empty()) {
        const float own = static_cast<float>(row.position - tile.first - j);
        s = fma(splat(-row.slope()), abs(own - __builtin_convertvector(lane_numbers(), Vec)), s);
      }
      if (p_.bias) s += load(bias_ + r * kTileKeys + j);
      const Bits lane_bits = (Bits)(1 << lane_numbers());
      s = (lane_bits & static_cast<uint32_t>(seen >> j)) != 0 ? s : splat(-INFINITY);
      store(scores + j, s);
      top = max(top, s);
    }
    const float peak = max_of_lanes(top);
    const Vec decay = exp(splat(peaks_[r] - peak));
    Vec total = {};
    for (int j = first; j < keys.stop; j += kLanes) {
      const Vec weight = exp(load(scores + j) - peak);
      store(scores + j, weight);
      total += weight;
    }
    totals_[r] = fma(totals_[r], decay, total);
    peaks_[r] = peak;
    decays_[r] = decay[0];
  }

  template <Dtype dtype>
  void add_values(const Operand& v, KeySpan keys) {
    for (int64_t d = 0; d < value_dim_; d += kColumns * kLanes)
      for (int r = 0; r < task_.rows; r += kRows)
        with_constant<kRows>(task_.rows - r, [&](auto rows) {
          const int columns = static_cast<int>(std::min<int64_t>((value_dim_ - d) / kLanes, kColumns));
          with_constant<kColumns>(columns, [&](auto n) {
            add_columns<dtype, decltype(rows)::value, n.value>(v, keys, r, d);
          });
        });
  }

  template <Dtype dtype, int R, int C>
  void add_columns(const Operand& v, KeySpan keys, int first_row, int64_t d) {
    constexpr int size = item_size(dtype);
    const float* weights = scores_ + first_row * kTileKeys;
    Vec sums[R][C] = {};
    for (int j = keys.first; j < keys.stop; ++j) {
      const char* value = v.data + j * v.stride + d * size;
      Vec columns[C];
      ANYATTN_UNROLL for (int c = 0; c < C; ++c) columns[c] = read<dtype>(value + c * kLanes * size, v.ahead);
      ANYATTN_UNROLL for (int r = 0; r < R; ++r) {
        const Vec weight = splat(weights[r * kTileKeys + j]);
        ANYATTN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = fma(weight, columns[c], sums[r][c]);
      }
    }
    ANYATTN_UNROLL for (int r = 0; r < R; ++r)
      ANYATTN_UNROLL for (int c = 0; c < C; ++c) {
        float* sum = weighted_ + (first_row + r) * value_dim_ + d + c * kLanes;
        store(sum, fma(load(sum), splat(decays_[first_row + r]), sums[r][c]));
      }
  }

  const Problem& p_;
  const Task& task_;
  const int64_t head_dim_, value_dim_;       // padded
  float *const queries_, *const weighted_;  // [row][dim]
  float *const scores_, *const bias_;       // [row][key]
  float* const packed_;  // for a K or V that can't be read as whole vectors
  Vec totals_[kMaxRows];  // spread over the lanes
  float peaks_[kMaxRows], decays_[kMaxRows];
};
