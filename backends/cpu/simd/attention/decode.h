// Flash attention for a few rows, where the time goes into reading K and V. The head dimension
// lies along the vector lanes. Each key and value is read from memory once, in place and in its
// own dtype, for all the rows.
class Decode {
 public:
  static constexpr int kMaxRows = kLanes == 16 ? 16 : 12;

  Decode(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        k_(p.k, p.head_dim),
        v_(p.v, p.value_dim),
        queries_(scratch.take(task.rows * k_.padded)),
        weighted_(scratch.take(task.rows * v_.padded)),
        scores_(scratch.take(task.rows * kTileKeys)),
        bias_(scratch.take(task.rows * kTileKeys)),
        packed_(scratch.take(kTileKeys * std::max(k_.padded, v_.padded))) {}

  void run(StopCheck& stop_check) {
    Row row(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row) {
      read_query(row, p_.q, queries_ + r * k_.padded);
      row_maxes_[r] = kLowestMax;
      row_sums_[r] = Vec{};
    }
    if (k_.in_pairs) reorder_pairs(queries_, task_.rows * k_.padded, false);
    std::memset(weighted_, 0, task_.rows * v_.padded * sizeof(float));

    for (Tile tile = tile_at(p_, task_, task_.first_key); tile.count && !stop_check.stopped();) {
      const Tile next = tile_at(p_, task_, tile.stop());
      attend_tile(tile, next.count ? next : tile);
      tile = next;
    }

    if (v_.in_pairs) reorder_pairs(weighted_, task_.rows * v_.padded, true);
    Row result(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++result)
      finish_row(task_, r, result, row_maxes_[r], sum_of_lanes(row_sums_[r]),
                 weighted_ + r * v_.padded);
  }

 private:
  // A register tile has up to this many rows, by 4 keys or 4 vectors of columns; or twice as many
  // rows by 2 vectors.
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 2;

  // K or V.
  struct Operand {
    const View& view;
    int64_t dim, padded;
    bool in_place, in_pairs;

    Operand(const View& view, int64_t dim)
        : view(view),
          dim(dim),
          padded(round_up(dim, kLanes)),
          in_place(view.strides[3] == item_size(view.dtype) &&
                   dim % (item_size(view.dtype) == 1 ? 2 * kLanes : kLanes) == 0),
          in_pairs(in_place && view.dtype == Dtype::kBFloat16 && dim % (2 * kLanes) == 0) {}
  };

  // Calls f(format, pass), where the pass covers the whole of the tile's K or V.
  template <class F>
  ANYATTN_INLINE void read_tile(const Operand& x, const char* data, const char* next, KeySpan keys,
                                F f) {
    const int64_t stride = x.view.strides[2];
    const Pass pass{data, stride, keys.first, keys.stop, reinterpret_cast<uintptr_t>(next), stride};
    if (x.in_pairs) return f(BFloat16Pairs{}, pass);
    if (x.in_place)
      return with_stored_dtype(x.view.dtype, [&](auto dtype) { f(Plain<dtype.value>{}, pass); });
    pack_tile(x.view, data, keys.stop, x.dim, packed_, x.padded);
    f(Plain<Dtype::kFloat32>{}, Pass{reinterpret_cast<char*>(packed_), x.padded * 4, keys.first,
                                     keys.stop, pass.ahead, stride});
  }

  // Calls f(pass, first row, constant row count) for each group of up to N rows, over some columns.
  // Where the next tile is one run of memory, the passes fetch it in order, each an equal share.
  template <int N, class F>
  ANYATTN_INLINE void for_each_group(const Operand& x, Pass pass, int64_t first_column,
                                     int64_t columns, F f) const {
    const int size = item_size(x.view.dtype), groups = (task_.rows + N - 1) / N;
    const bool is_one_run = pass.ahead_stride == x.dim * size;
    pass.ahead += first_column * size * (is_one_run ? kTileKeys : 1);
    if (is_one_run) pass.ahead_stride = static_cast<uint32_t>(columns * size) / groups;
    for (int group = 0, first = 0; group < groups; ++group) {
      const int rows = (task_.rows - first) / (groups - group);
      with_constant<N>(rows, [&](auto constant) { f(pass, first, constant); });
      pass.ahead += pass.ahead_stride * (is_one_run ? kTileKeys : 1);
      first += rows;
    }
  }

  void attend_tile(const Tile& tile, const Tile& next) {
    uint64_t seen[kMaxRows], visible = 0;
    Row row(p_, task_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row)
      visible |= seen[r] = visible_keys(row, tile, bias_ + r * kTileKeys);
    if (!visible) return;
    const KeySpan keys(visible);

    read_tile(k_, tile.k, next.k, keys, [&](auto format, Pass pass) { score(format, pass); });
    if (p_.k_scales) scale_scores(p_.k_scales, tile);
    if (!p_.slopes.empty()) tile.offsets(key_offsets_);
    const bool adjusted = p_.softcap || !p_.slopes.empty() || p_.bias;
    for (int r = 0; r < task_.rows; ++r) {
      if (adjusted || ~seen[r]) adjust_scores(r, tile, seen[r]);
      exponentiate(r);
    }
    if (p_.v_scales) scale_scores(p_.v_scales, tile);
    read_tile(v_, tile.v, next.v, keys, [&](auto format, Pass pass) { add_values(format, pass); });
  }

  template <class Format>
  void score(Format, Pass whole) {
    for_each_group<kTileRows>(k_, whole, 0, k_.dim, [&](Pass pass, int first, auto rows) {
      const float* queries = queries_ + first * k_.padded;
      float* scores = scores_ + first * kTileKeys;
      const auto run = task_.rows > kTileRows ? score_keys<Format, rows.value, true>
                                              : score_keys<Format, rows.value, false>;
      if (pass.stop_key >= 4) return run(pass, queries, k_.padded, scores);
      for (int j = 0; j < pass.stop_key; ++j)  // Too few: each key stands in for four.
        run({pass.data + j * pass.stride, 0, 0, 4, pass.ahead, 0}, queries, k_.padded, scores + j);
    });
  }

  // A token's scale can be applied to its score or weight, and not to each of its codes.
  void scale_scores(const View& view, const Tile& tile) {
    float scales[kTileKeys];
    read_scales(p_, view, task_, tile, scales);
    for (float* row = scores_; row < scores_ + task_.rows * kTileKeys; row += kTileKeys)
      for (int j = 0; j < tile.count; j += kLanes) store(row + j, load(row + j) * load(scales + j));
  }

  // Also hides the scores that no key was read for.
  void adjust_scores(int r, const Tile& tile, uint64_t seen) {
    const Row row(p_, task_, r);
    float* scores = scores_ + r * kTileKeys;
    for (int j = 0; j < kTileKeys; j += kLanes) {
      Vec s = load(scores + j);
      if (p_.softcap) s = soft_capped(s, p_.softcap);
      if (!p_.slopes.empty()) {
        const float own = static_cast<float>(row.position - tile.position(0));
        s = fma(splat(-row.slope()), abs(own - load(key_offsets_ + j)), s);
      }
      if (p_.bias) s += load(bias_ + r * kTileKeys + j);
      const Bits lane_bits = (Bits)(1 << lane_numbers());
      store(scores + j, (lane_bits & static_cast<uint32_t>(seen >> j)) != 0 ? s : splat(-INFINITY));
    }
  }

  // Turns one row's scores into weights, and sets what its earlier sums must be multiplied by.
  ANYATTN_INLINE void exponentiate(int r) {
    float* scores = scores_ + r * kTileKeys;
    Vec top = splat(row_maxes_[r]);
    UNROLLED_FOR (int j = 0; j < kTileKeys; j += kLanes) top = max(top, load(scores + j));
    decays_[r] = 1;
    if (lanes_unequal(top, splat(row_maxes_[r]))) {  // A new maximum is rare in a long row.
      const float row_max = max_of_lanes(top);
      decays_[r] = exp(splat(row_maxes_[r] - row_max))[0];
      row_maxes_[r] = row_max;
    }
    const Vec row_max = splat(row_maxes_[r]);
    Vec row_sum = {};
    UNROLLED_FOR (int j = 0; j < kTileKeys; j += kLanes) {
      const Vec weight = exp(load(scores + j) - row_max);
      store(scores + j, weight);
      row_sum += weight;
    }
    row_sums_[r] = fma(row_sums_[r], splat(decays_[r]), row_sum);
  }

  template <class Format>
  void add_values(Format, Pass whole) {
    if (task_.rows <= kTileRows)
      add_columns<Format, kTileRows, 4 * kLanes>(whole);
    else
      add_columns<Format, 2 * kTileRows, 2 * kLanes>(whole);
  }

  template <class Format, int max_rows, int max_columns>
  void add_columns(Pass whole) {
    constexpr int kRead = Format::kVectors * kLanes;
    for (int64_t d = 0; d < v_.padded; d += max_columns) {
      const int columns = static_cast<int>(std::min<int64_t>(max_columns, v_.padded - d));
      for_each_group<max_rows>(v_, whole, d, columns, [&](Pass pass, int first, auto rows) {
        pass.data += d / kRead * Format::kBytes;
        with_constant<max_columns / kRead>(columns / kRead, [&](auto reads) {
          weigh_values<Format, decltype(rows)::value, reads.value>(
              pass, scores_ + first * kTileKeys, decays_ + first, v_.padded,
              weighted_ + first * v_.padded + d);
        });
      });
    }
  }

  const Problem& p_;
  const Task& task_;
  const Operand k_, v_;
  float *const queries_, *const weighted_;  // [row][dim]
  float *const scores_, *const bias_;       // [row][key]
  float* const packed_;                     // for a K or V that can't be read as whole vectors
  Vec row_sums_[kMaxRows];                  // spread over the lanes
  float row_maxes_[kMaxRows], decays_[kMaxRows];
  float key_offsets_[kTileKeys];  // for ALiBi
};
