// Flash attention for a few rows, where the time goes into reading K and V. The head dimension
// lies along the vector lanes. Each key and value is read from memory once, in place and in its
// own dtype, for all the rows. A task with several heads reads a tile of each before it moves on.
class Decode {
 public:
  static constexpr int kMaxRows = kLanes == 16 ? 16 : 12;

  Decode(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        head_(task),
        k_(p.k, p.head_dim),
        v_(p.v, p.value_dim),
        state_floats_(round_up(task.rows * (k_.padded + v_.padded + kLanes + 1), 16)),
        states_(scratch.take(task.heads * state_floats_)),
        scores_(scratch.take(task.rows * kTileKeys)),
        bias_(scratch.take(task.rows * kTileKeys)),
        packed_(scratch.take(kTileKeys * std::max(k_.padded, v_.padded))) {}

  void run(StopCheck& stop_check) {
    for (int head = 0; head < task_.heads; ++head) start_head(head);
    for (TileWalk walk(p_, task_); walk.tile().count && !stop_check.stopped(); walk.advance())
      for (int head = 0; head < task_.heads; ++head) {
        select_head(head);
        if (head + 1 < task_.heads)
          attend_tile(walk.tile(), walk.tile(), head_.kv_head + 1);
        else
          attend_tile(walk.tile(), walk.next(), task_.kv_head);
      }
    for (int head = 0; head < task_.heads; ++head) finish_head(head);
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

  // Makes one of the task's heads the one that the other methods work on.
  void select_head(int head) {
    head_.kv_head = task_.kv_head + head;
    queries_ = states_ + head * state_floats_;
    weighted_ = queries_ + task_.rows * k_.padded;
    row_sums_ = weighted_ + task_.rows * v_.padded;
    row_maxes_ = row_sums_ + task_.rows * kLanes;
  }

  void start_head(int head) {
    select_head(head);
    Row row(p_, head_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row) {
      read_query(row, p_.q, queries_ + r * k_.padded);
      row_maxes_[r] = kLowestMax;
      store(row_sums_ + r * kLanes, Vec{});
    }
    if (k_.in_pairs) reorder_pairs(queries_, task_.rows * k_.padded, false);
    std::memset(weighted_, 0, task_.rows * v_.padded * sizeof(float));
  }

  void finish_head(int head) {
    select_head(head);
    if (v_.in_pairs) reorder_pairs(weighted_, task_.rows * v_.padded, true);
    Row row(p_, head_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row)
      finish_row(task_, head * task_.rows + r, row, row_maxes_[r],
                 sum_of_lanes(load(row_sums_ + r * kLanes)), weighted_ + r * v_.padded);
  }

  // Calls f(format, tokens), with tokens that can be read as whole vectors.
  template <class F>
  ANYATTN_INLINE void read_tile(const Operand& x, Tokens tokens, KeySpan keys, F f) {
    if (x.in_pairs) return f(BFloat16Pairs{}, tokens);
    if (x.in_place)
      return with_stored_dtype(x.view.dtype, [&](auto dtype) { f(Plain<dtype.value>{}, tokens); });
    const int count = static_cast<int>(round_up(keys.stop, Tile::kGroup));
    pack_tile(x.view, tokens, count, x.dim, packed_, x.padded);
    int64_t offsets[kTileKeys];
    for (int j = 0; j < count; ++j) offsets[j] = j * x.padded * sizeof(float);
    f(Plain<Dtype::kFloat32>{}, Tokens{reinterpret_cast<char*>(packed_), offsets});
  }

  // Calls f(first row, constant row count) for each group of up to N rows.
  template <int N, class F>
  ANYATTN_INLINE void for_each_group(F f) const {
    const int groups = (task_.rows + N - 1) / N;
    for (int group = 0, first = 0; group < groups; ++group) {
      const int rows = (task_.rows - first) / (groups - group);
      with_constant<N>(rows, [&](auto constant) { f(first, constant); });
      first += rows;
    }
  }

  // What will be read after the tile in hand: some K or V of a tile and a head.
  struct Ahead {
    Tokens tokens;
    int count;

    Fetcher fetcher(const Operand& x, int64_t steps) const {
      return {tokens, count, bytes_to_fetch(x.view, x.dim), steps};
    }
  };

  void attend_tile(const Tile& tile, const Tile& next, int64_t next_head) {
    uint64_t seen[kMaxRows], visible = 0;
    Row row(p_, head_, 0);
    for (int r = 0; r < task_.rows; ++r, ++row)
      visible |= seen[r] = visible_keys(row, tile, bias_ + r * kTileKeys);
    if (!visible) return;
    const KeySpan keys(visible);

    read_tile(k_, tile.keys(p_, head_.kv_head), keys, [&](auto format, Tokens tokens) {
      score(format, tokens, keys, {next.keys(p_, next_head), next.count});
    });
    if (p_.k_scales) scale_scores(p_.k_scales, tile);
    if (!p_.slopes.empty()) tile.distances(key_distances_);
    const bool adjusted = p_.softcap || !p_.slopes.empty() || p_.bias;
    for (int r = 0; r < task_.rows; ++r) {
      if (adjusted || ~seen[r]) adjust_scores(r, tile, seen[r]);
      exponentiate(r);
    }
    if (p_.v_scales) scale_scores(p_.v_scales, tile);
    read_tile(v_, tile.values(p_, head_.kv_head), keys, [&](auto format, Tokens tokens) {
      add_values(format, tokens, keys, {next.values(p_, next_head), next.count});
    });
  }

  template <class Format>
  void score(Format, Tokens tokens, KeySpan keys, Ahead ahead) {
    const int64_t reads = ceil_div(task_.rows, kTileRows) * k_.padded / (Format::kVectors * kLanes);
    Fetcher fetcher = ahead.fetcher(k_, reads * ceil_div(keys.stop - keys.first, Tile::kGroup));
    for_each_group<kTileRows>([&](int first, auto rows) {
      score_keys<Format, rows.value>(tokens, keys, fetcher, queries_ + first * k_.padded, k_.padded,
                                     scores_ + first * kTileKeys);
    });
  }

  // A token's scale can be applied to its score or weight, and not to each of its codes.
  void scale_scores(const View& view, const Tile& tile) {
    float scales[kTileKeys];
    read_scales(p_, view, head_.kv_head, tile, scales);
    for (float* row = scores_; row < scores_ + task_.rows * kTileKeys; row += kTileKeys)
      for (int j = 0; j < tile.count; j += kLanes) store(row + j, load(row + j) * load(scales + j));
  }

  // Also hides the scores that no key was read for.
  void adjust_scores(int r, const Tile& tile, uint64_t seen) {
    const Row row(p_, head_, r);
    float* scores = scores_ + r * kTileKeys;
    for (int j = 0; j < kTileKeys; j += kLanes) {
      Vec s = load(scores + j);
      if (p_.softcap) s = soft_capped(s, p_.softcap);
      if (!p_.slopes.empty()) {
        const float own = static_cast<float>(row.position - tile.position(0));
        s = fma(splat(-row.slope()), abs(own - load(key_distances_ + j)), s);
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
    float* const sum = row_sums_ + r * kLanes;
    store(sum, fma(load(sum), splat(decays_[r]), row_sum));
  }

  template <class Format>
  void add_values(Format, Tokens tokens, KeySpan keys, Ahead ahead) {
    if (task_.rows <= kTileRows)
      add_columns<Format, kTileRows, 4 * kLanes>(tokens, keys, ahead);
    else
      add_columns<Format, 2 * kTileRows, 2 * kLanes>(tokens, keys, ahead);
  }

  template <class Format, int max_rows, int max_columns>
  void add_columns(Tokens tokens, KeySpan keys, Ahead ahead) {
    constexpr int kRead = Format::kVectors * kLanes;
    const int64_t passes = ceil_div(task_.rows, max_rows) * ceil_div(v_.padded, max_columns);
    Fetcher fetcher = ahead.fetcher(v_, passes * (keys.stop - keys.first));
    for (int64_t d = 0; d < v_.padded; d += max_columns) {
      const int columns = static_cast<int>(std::min<int64_t>(max_columns, v_.padded - d));
      const Tokens part{tokens.head + d / kRead * Format::kBytes, tokens.offsets};
      for_each_group<max_rows>([&](int first, auto rows) {
        with_constant<max_columns / kRead>(columns / kRead, [&](auto reads) {
          weigh_values<Format, decltype(rows)::value, reads.value>(
              part, keys, fetcher, scores_ + first * kTileKeys, decays_ + first, v_.padded,
              weighted_ + first * v_.padded + d);
        });
      });
    }
  }

  const Problem& p_;
  const Task& task_;
  Task head_;  // the task, as if it had only the selected head
  const Operand k_, v_;
  const int64_t state_floats_;
  float* const states_;  // for each head, the four arrays that `select_head` points into
  float *const scores_, *const bias_;  // [row][key]
  float* const packed_;                // for a K or V that can't be read as whole vectors
  float *queries_ = nullptr, *weighted_ = nullptr;  // [row][dim]
  float* row_sums_ = nullptr;                       // [row][lane]
  float* row_maxes_ = nullptr;
  float decays_[kMaxRows];
  float key_distances_[kTileKeys];  // for ALiBi
};
