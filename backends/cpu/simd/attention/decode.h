// Flash attention for a few rows, where the time goes into reading K and V. The head dimension
// lies along the vector lanes. Each key and value is read from memory once, in place and in its
// own dtype, for all the rows.
//
// Memory is fastest when it is read in order. So where heads lie among each other, a task has
// several, and reads a slab of a tile's keys for all of them before the next slab.
class Decode {
 public:
  static constexpr int kMaxRows = kLanes == 16 ? 16 : 12;

  Decode(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        k_(p.k, p.head_dim),
        v_(p.v, p.value_dim),
        slab_keys_(slab_keys()),
        lead_keys_(lead_keys()),
        head_floats_(round_up(task.rows * (k_.padded + v_.padded + 2 * kTileKeys), 16)),
        heads_(reinterpret_cast<Head*>(scratch.take(task.heads * sizeof(Head) / sizeof(float)))),
        floats_(scratch.take(task.heads * head_floats_)),
        packed_(scratch.take(kTileKeys * std::max(k_.padded, v_.padded))) {}

  void run(StopCheck& stop_check) {
    const Sight sight(p_, task_, 0, task_.rows);
    for (int h = 0; h < task_.heads; ++h) start_head(h);
    for (TileWalk walk(p_, task_); walk.tile().count && !stop_check.stopped(); walk.advance())
      attend_tile(sight, walk.tile(), walk.next());
    for (int h = 0; h < task_.heads; ++h) finish_head(h);
  }

 private:
  // A register tile has up to this many rows, by 4 keys or 4 vectors of columns; or twice as many
  // rows by 2 vectors.
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 2;
  static constexpr int kLeastSlabKeys = 16;
  // Fetching runs about this far ahead of reading. Much further, and lines leave the cache unread.
  static constexpr int64_t kLeadBytes = 48 << 10;

  // K or V.
  struct Operand {
    const View& view;
    int64_t dim, padded, bytes;
    bool in_place, in_pairs;

    Operand(const View& view, int64_t dim)
        : view(view),
          dim(dim),
          padded(round_up(dim, kLanes)),
          bytes(dim * item_size(view.dtype)),
          in_place(view.strides[3] == item_size(view.dtype) &&
                   dim % (item_size(view.dtype) == 1 ? 2 * kLanes : kLanes) == 0),
          in_pairs(in_place && view.dtype == Dtype::kBFloat16 && dim % (2 * kLanes) == 0) {}
  };

  // The rows of one KV head.
  struct Head {
    Task task;                  // as if it had no other head
    float *queries, *weighted;  // [row][dim]
    float *scores, *bias;       // [row][key]
    Vec row_sums[kMaxRows];     // spread over the lanes
    float row_maxes[kMaxRows], center_scores[kMaxRows];
    uint64_t seen[kMaxRows], visible;  // of the tile's keys, by each row and by any
  };

  // The keys of a tile from `first` on, as far as a slab reaches.
  struct Slab {
    const Places* places;
    int first, tile_keys;
  };

  // A slab is one of the usual small pages, or two if they aren't too much to fetch at a time.
  int slab_keys() const {
    if (task_.heads == 1 && !p_.has_small_pages()) return kTileKeys;
    const bool two_fit = 2 * kLeastSlabKeys * task_.heads * k_.bytes <= kLeadBytes;
    return two_fit ? 2 * kLeastSlabKeys : kLeastSlabKeys;
  }

  // How many keys ahead to fetch: whole slabs, and a tile at most.
  int lead_keys() const {
    int keys = slab_keys_;
    while (keys < kTileKeys && 2 * keys * task_.heads * k_.bytes <= kLeadBytes) keys *= 2;
    return keys;
  }

  void start_head(int h) {
    Head& head = *new (heads_ + h) Head;
    head.task = task_, head.task.kv_head += h;
    head.queries = floats_ + h * head_floats_;
    head.weighted = head.queries + task_.rows * k_.padded;
    head.scores = head.weighted + task_.rows * v_.padded;
    head.bias = head.scores + task_.rows * kTileKeys;
    Row row(p_, head.task, 0);
    for (int r = 0; r < task_.rows; ++r, ++row) {
      read_query(row, p_.q, head.queries + r * k_.padded);
      head.row_maxes[r] = kLowestMax;
      head.row_sums[r] = Vec{};
      head.center_scores[r] = p_.key_center ? center_score(row, head.task.kv_head) : 0;
    }
    if (k_.in_pairs) reorder_pairs(head.queries, task_.rows * k_.padded, false);
    std::memset(head.weighted, 0, task_.rows * v_.padded * sizeof(float));
  }

  void finish_head(int h) {
    const Head& head = heads_[h];
    if (v_.in_pairs) reorder_pairs(head.weighted, task_.rows * v_.padded, true);
    Row row(p_, head.task, 0);
    for (int r = 0; r < task_.rows; ++r, ++row)
      finish_row(task_, h * task_.rows + r, row, head.row_maxes[r], sum_of_lanes(head.row_sums[r]),
                 head.weighted + r * v_.padded);
  }

  void find_visible(const Sight& sight, const Tile& tile) {
    const uint64_t seen_by_all = sight.of(tile).all;
    const bool all_see_all = !~seen_by_all && !p_.mask && !p_.bias;
    for (Head* head = heads_; head < heads_ + task_.heads; ++head) {
      if (all_see_all) {
        std::fill_n(head->seen, kMaxRows, head->visible = seen_by_all);
        continue;
      }
      head->visible = 0;
      Row row(p_, head->task, 0);
      for (int r = 0; r < task_.rows; ++r, ++row)
        head->visible |= head->seen[r] = visible_keys(row, tile, head->bias + r * kTileKeys);
    }
  }

  void attend_tile(const Sight& sight, const Tile& tile, const Tile& next) {
    find_visible(sight, tile);
    read_tile(k_, tile.k, tile.count, next.k, next.count,
              [&](auto format, Head& head, const Pass& pass) { score(format, head, pass); });
    if (!p_.slopes.empty()) tile.distances(key_distances_);
    for (Head* head = heads_; head < heads_ + task_.heads; ++head)
      if (head->visible) weigh(*head, tile);
    read_tile(v_, tile.v, tile.count, next.v, next.count,
              [&](auto format, Head& head, const Pass& pass) { add_values(format, head, pass); });
  }

  // Calls f(format, head, pass) for each slab of a tile's K or V, and each head that sees it.
  template <class F>
  ANYATTN_INLINE void read_tile(const Operand& x, const Places& places, int count,
                                const Places& next, int next_count, F f) {
    const int whole_slabs = (count + slab_keys_ - 1) & -slab_keys_;
    for (int first = 0; first < count; first += slab_keys_) {
      const int stop = first + slab_keys_, later = first + lead_keys_;
      Slab ahead{&places, first, count};  // At the end there is nothing else to fetch.
      if (later < count)
        ahead.first = later;
      else if (later - whole_slabs < next_count)
        ahead = {&next, later - whole_slabs, next_count};
      const uint64_t in_slab = bit_range(first, stop, count);
      for (int h = 0; h < task_.heads; ++h) {
        Head& head = heads_[h];
        if (!(head.visible & in_slab)) continue;
        const KeySpan keys(head.visible & in_slab);
        Pass pass{places.in(x.view, head.task.kv_head), keys.first, keys.stop};
        aim(pass, x, h, ahead);
        read_slab(x, pass, [&](auto format, const Pass& readable) { f(format, head, readable); });
      }
    }
  }

  // Has a head's pass fetch the two halves of a later slab side by side. If a half lies in several
  // pieces, the slab is fetched at once instead.
  ANYATTN_INLINE void aim(Pass& pass, const Operand& x, int h, Slab slab) const {
    const int64_t *strides = x.view.strides, *offsets = slab.places->offsets + slab.first;
    const Tokens tokens{slab.places->in(x.view, task_.kv_head + h).base, offsets};
    const int count = std::min(slab_keys_, slab.tile_keys - slab.first);
    const int half = slab_keys_ / 2, second = count > half ? half : 0;
    const auto is_one_piece = [&](int first) {
      const int last = std::min(first + half, count) - 1;
      return offsets[last] - offsets[first] == (last - first) * strides[2];
    };
    pass.ahead = reinterpret_cast<uintptr_t>(tokens[0]);
    if (!is_one_piece(0) || !is_one_piece(second)) {
      const int64_t bytes = bytes_to_fetch(x.view, x.dim);
      for (int j = 0; j < count; ++j) fetch_bytes(tokens[j], bytes);
      return;
    }
    pass.ahead_stride = strides[2], pass.ahead_gap = offsets[second] - offsets[0];
    // Where the heads make one run together, each fetches a share of it, whoever's keys those are.
    const bool by_token = strides[1] == x.bytes && strides[2] == task_.heads * x.bytes;
    const bool by_head = strides[2] == x.bytes && strides[1] == slab_keys_ * x.bytes;
    if (!by_token && !by_head) return;
    pass.ahead += h * (half * x.bytes - strides[1]);
    pass.ahead_stride = x.bytes;
    if (by_head) pass.ahead_gap = task_.heads * half * x.bytes;
  }

  // Calls f(format, pass), with a pass whose tokens can be read as whole vectors.
  template <class F>
  ANYATTN_INLINE void read_slab(const Operand& x, Pass pass, F f) {
    if (x.in_pairs) return f(BFloat16Pairs{}, pass);
    if (x.in_place)
      return with_stored_dtype(x.view.dtype, [&](auto dtype) { f(Plain<dtype.value>{}, pass); });
    const int first = pass.first_key / Tile::kGroup * Tile::kGroup;
    const int stop = static_cast<int>(round_up(pass.stop_key, Tile::kGroup));
    pack_tile(x.view, {pass.tokens.base, pass.tokens.offsets + first}, stop - first, x.dim, packed_,
              x.padded);
    int64_t offsets[kTileKeys];
    for (int j = first; j < stop; ++j) offsets[j] = (j - first) * x.padded * sizeof(float);
    pass.tokens = {reinterpret_cast<char*>(packed_), offsets};
    f(Plain<Dtype::kFloat32>{}, pass);
  }

  // Calls f(pass, first row, constant row count) for each group of up to N rows, over `parts` times
  // `columns` columns. Where the later slab's halves are runs of memory, the passes fetch them in
  // order, each an equal share.
  template <int N, class F>
  ANYATTN_INLINE void for_each_group(const Operand& x, Pass pass, int64_t first_column,
                                     int64_t columns, int64_t parts, F f) const {
    const int size = item_size(x.view.dtype), groups = (task_.rows + N - 1) / N;
    const bool is_one_run = pass.ahead_stride == x.bytes;
    const int pairs = slab_keys_ / 2;
    pass.ahead += first_column * size * (is_one_run ? pairs : 1);
    if (is_one_run) pass.ahead_stride = columns * size;
    if (is_one_run && groups > 1)
      pass.ahead_stride = static_cast<uint32_t>(columns * size) / groups;
    pass.ahead_part = is_one_run ? pass.ahead_stride * pairs : columns * size;
    if (groups == 1) return with_constant<N>(task_.rows, [&](auto rows) { f(pass, 0, rows); });
    for (int group = 0, first = 0; group < groups; ++group) {
      const int rows = (task_.rows - first) / (groups - group);
      with_constant<N>(rows, [&](auto constant) { f(pass, first, constant); });
      pass.ahead += is_one_run ? parts * pass.ahead_part : pass.ahead_stride;
      first += rows;
    }
  }

  template <class Format>
  void score(Format, Head& head, const Pass& whole) {
    for_each_group<kTileRows>(k_, whole, 0, k_.dim, 1, [&](const Pass& pass, int first, auto rows) {
      const auto run = task_.rows > kTileRows ? score_keys<Format, rows.value, true>
                                              : score_keys<Format, rows.value, false>;
      run(pass, head.queries + first * k_.padded, k_.padded, head.scores + first * kTileKeys);
    });
  }

  // Turns a head's scores into weights.
  void weigh(Head& head, const Tile& tile) {
    if (p_.k_scales) scale_scores(head, p_.k_scales, tile, head.center_scores);
    const bool adjusted = p_.softcap || !p_.slopes.empty() || p_.bias;
    for (int r = 0; r < task_.rows; ++r) {
      if (adjusted || ~head.seen[r]) adjust_scores(head, r, tile);
      exponentiate(head, r);
    }
    if (p_.dropout) drop(head, tile);
    if (p_.v_scales) scale_scores(head, p_.v_scales, tile, nullptr);
  }

  void drop(Head& head, const Tile& tile) {
    Row row(p_, head.task, 0);
    for (int r = 0; r < task_.rows; ++r, ++row) {
      float* weights = head.scores + r * kTileKeys;
      const uint32_t word = row_word(row);
      for (int j = 0; j < tile.count; j += kLanes) {
        const Bits words = key_words(p_.dropout, tile.first + j) + word;
        store(weights + j, load(weights + j) * dropout_factors(p_.dropout, words));
      }
    }
  }

  // A token's scale can be applied to its score or weight, and not to each of its codes.
  // Each row's entry in `shifts` is then added, unless that is null.
  void scale_scores(Head& head, const View& view, const Tile& tile, const float* shifts) {
    float scales[kTileKeys];
    read_scales(p_, view, head.task.kv_head, tile, scales);
    for (int r = 0; r < task_.rows; ++r) {
      float* row = head.scores + r * kTileKeys;
      const Vec shift = splat(shifts ? shifts[r] : 0);
      for (int j = 0; j < tile.count; j += kLanes)
        store(row + j, fma(load(row + j), load(scales + j), shift));
    }
  }

  // Also hides the scores that no key was read for.
  void adjust_scores(Head& head, int r, const Tile& tile) {
    const Row row(p_, head.task, r);
    const uint64_t seen = head.seen[r];
    float* scores = head.scores + r * kTileKeys;
    for (int j = 0; j < kTileKeys; j += kLanes) {
      Vec s = load(scores + j);
      if (p_.softcap) s = soft_capped(s, p_.softcap);
      if (!p_.slopes.empty()) {
        const float own = static_cast<float>(row.position - tile.position(0));
        s = fma(splat(-row.slope()), abs(own - load(key_distances_ + j)), s);
      }
      if (p_.bias) s += load(head.bias + r * kTileKeys + j);
      const Bits lane_bits = (Bits)(1 << lane_numbers());
      store(scores + j, (lane_bits & static_cast<uint32_t>(seen >> j)) != 0 ? s : splat(-INFINITY));
    }
  }

  // Turns one row's scores into weights, and makes its earlier sums relative to the same maximum.
  ANYATTN_INLINE void exponentiate(Head& head, int r) {
    float* scores = head.scores + r * kTileKeys;
    Vec row_max = splat(head.row_maxes[r]), top = row_max;
    UNROLLED_FOR (int j = 0; j < kTileKeys; j += kLanes) top = max(top, load(scores + j));
    if (lanes_unequal(top, row_max)) {  // A new maximum is rare in a long row.
      top = splat(head.row_maxes[r] = max_of_lanes(top));
      const Vec decay = exp(row_max - top);
      float* weighted = head.weighted + r * v_.padded;
      for (int64_t d = 0; d < v_.padded; d += kLanes)
        store(weighted + d, load(weighted + d) * decay);
      head.row_sums[r] *= decay;
      row_max = top;
    }
    Vec row_sum = {};
    UNROLLED_FOR (int j = 0; j < kTileKeys; j += kLanes) {
      const Vec weight = exp(load(scores + j) - row_max);
      store(scores + j, weight);
      row_sum += weight;
    }
    head.row_sums[r] += row_sum;
  }

  template <class Format>
  void add_values(Format, Head& head, const Pass& whole) {
    if (task_.rows <= kTileRows)
      add_columns<Format, kTileRows, 4 * kLanes>(head, whole);
    else
      add_columns<Format, 2 * kTileRows, 2 * kLanes>(head, whole);
  }

  template <class Format, int max_rows, int max_columns>
  void add_columns(Head& head, const Pass& whole) {
    constexpr int kRead = Format::kVectors * kLanes;
    // Groups of rows take turns at each few columns, unless those are sure to stay in L1.
    const bool sweeps = task_.rows <= max_rows || slab_keys_ < kTileKeys;
    for (int64_t d = 0; d < v_.padded;) {
      const int64_t left = v_.padded - d, width = std::min<int64_t>(max_columns, left);
      const int64_t parts = sweeps ? std::max<int64_t>(left / max_columns, 1) : 1;
      for_each_group<max_rows>(v_, whole, d, width, parts, [&](Pass pass, int first, auto rows) {
        pass.tokens.base += d / kRead * Format::kBytes;
        with_constant<max_columns / kRead>(width / kRead, [&](auto reads) {
          weigh_values<Format, decltype(rows)::value, reads.value>(
              pass, parts, head.scores + first * kTileKeys, v_.padded,
              head.weighted + first * v_.padded + d);
        });
      });
      d += parts * width;
    }
  }

  const Problem& p_;
  const Task& task_;
  const Operand k_, v_;
  const int slab_keys_, lead_keys_;
  const int64_t head_floats_;
  Head* const heads_;
  float* const floats_;             // what the heads point to
  float* const packed_;             // for a K or V that can't be read as whole vectors
  float key_distances_[kTileKeys];  // for ALiBi
};
