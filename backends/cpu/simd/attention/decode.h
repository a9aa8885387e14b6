// Flash attention for a few rows, where the time goes into reading K and V. Each key and value
// is read from memory once, in place and in its own dtype, for all the rows.
//
// Memory is fastest when it is read in order. So where heads lie among each other, a task has
// several, and reads a slab of a tile's keys for all of them before the next slab.
template <class Products>
class Decode {
 public:
  static constexpr int kMaxRows = kDecodeRows;

  Decode(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        k_(p.k, p.head_dim),
        v_(p.v, p.value_dim),
        slab_keys_(slab_keys()),
        lead_keys_(lead_keys()),
        products_(p, task.rows, slab_keys_, scratch),
        head_floats_(
            round_up(task.rows * (products_.query_floats() + v_.padded + 2 * kTileKeys), 16)),
        heads_(reinterpret_cast<Head*>(scratch.take(task.heads * sizeof(Head) / sizeof(float)))),
        floats_(scratch.take(task.heads * head_floats_)),
        centers_(p, task, scratch),
        mods_(p, task.heads * task.rows, false, scratch),
        before_(scratch.take(task.rows * v_.padded)),
        trial_(scratch.take(task.rows * v_.padded)),
        joined_(scratch.take(task.heads * task.rows * partial_floats(v_.dim))) {}

  void run(StopCheck& stop_check) {
    const Sight sight(p_, task_, 0, task_.rows);
    for (int h = 0; h < task_.heads; ++h) start_head(h);
    if (p_.mods) mods_.start_task(task_);
    TileWalk walk(p_, task_);
    for (int64_t part = task_.first_part; part < task_.stop_part; ++part) {
      for (int h = 0; h < task_.heads; ++h) start_part(heads_[h]);
      const int64_t stop = task_.parts.start_of(part + 1);
      for (; walk.tile().count && walk.tile().first < stop; walk.advance()) {
        if (stop_check.stopped()) return;
        attend_tile(sight, walk.tile(), walk.next());
      }
      for (int h = 0; h < task_.heads; ++h) finish_part(h, part);
    }
  }

 private:
  static constexpr int kTileVectors = kTileKeys / kLanes, kLeastSlabKeys = 16;
  // Fetching runs about this far ahead of reading. Much further, and lines leave the cache unread.
  static constexpr int64_t kLeadBytes = 48 << 10;

  // The rows of one KV head.
  struct Head {
    Task task;                  // as if it had no other head
    float *queries, *weighted;  // [row][dim]
    float *scores, *bias;       // [row][key]
    Vec row_sums[kMaxRows];     // spread over the lanes
    float row_maxes[kMaxRows];
    uint64_t seen[kMaxRows], visible, common;  // the tile's keys that each row sees, any, and all
  };

  // The keys of a tile from `first` on, as far as a slab reaches.
  struct Slab {
    const Places* places;
    int first, tile_keys;
  };

  // A slab is one of the usual small pages, or two if they aren't too much to fetch at a time. Each
  // slab's values are summed apart, so its size must not follow how many heads the task was given.
  int slab_keys() const {
    const int64_t heads = p_.heads_together();
    if (p_.is_invariant || (heads == 1 && !p_.has_small_pages() && !p_.lists_keys))
      return kTileKeys;
    const bool two_fit = 2 * kLeastSlabKeys * heads * k_.bytes <= kLeadBytes;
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
    head.weighted = head.queries + task_.rows * products_.query_floats();
    head.scores = head.weighted + task_.rows * v_.padded;
    head.bias = head.scores + task_.rows * kTileKeys;
    const Row row(p_, head.task, 0);
    products_.read_queries(row, head.queries);
    if (p_.key_centers) centers_.start_head(h, row);
  }

  void start_part(Head& head) {
    for (int r = 0; r < task_.rows; ++r) head.row_maxes[r] = kLowestMax, head.row_sums[r] = Vec{};
    std::memset(head.weighted, 0, task_.rows * v_.padded * sizeof(float));
  }

  void finish_part(int h, int64_t part) {
    const Head& head = heads_[h];
    const int64_t dim = v_.dim, floats = partial_floats(dim), earlier = part - task_.first_part;
    products_.finish(head.weighted);
    float* kept = task_.partial ? task_.partial + earlier * task_.part_stride : joined_;
    kept += h * task_.rows * floats;
    Row row(p_, head.task, 0);
    for (int r = 0; r < task_.rows; ++r, ++row, kept += floats) {
      const auto add = task_.partial || !earlier ? keep_part : join_part;
      add(kept, head.row_maxes[r], sum_of_lanes(head.row_sums[r]), head.weighted + r * v_.padded,
          dim);
      if (!task_.partial && part + 1 == task_.stop_part)
        write_result(row, kept[0], kept[1], kept + 2);
    }
  }

  void find_visible(const Sight& sight, const Tile& tile) {
    const uint64_t seen_by_all = sight.of(tile).all;
    const bool all_see_all = !~seen_by_all && !p_.mask && !p_.bias;
    for (Head* head = heads_; head < heads_ + task_.heads; ++head) {
      if (all_see_all) {
        std::fill_n(head->seen, kMaxRows, head->visible = head->common = seen_by_all);
        continue;
      }
      head->visible = 0, head->common = ~uint64_t{0};
      Row row(p_, head->task, 0);
      for (int r = 0; r < task_.rows; ++r, ++row) {
        head->seen[r] = visible_keys(row, tile, head->bias + r * kTileKeys);
        head->visible |= head->seen[r], head->common &= head->seen[r];
      }
    }
  }

  int row_among_heads(const Head& head, int r) const {
    return static_cast<int>(&head - heads_) * task_.rows + r;
  }

  __attribute__((noinline)) void apply_mask_mod(const Tile& tile) {
    mods_.start_tile(tile);
    for (Head* head = heads_; p_.mods.has_mask() && head < heads_ + task_.heads; ++head) {
      head->visible = 0;
      for (int r = 0; r < task_.rows; ++r) {
        if (!head->seen[r]) continue;
        const ModLine mask = mods_.run(kMask, row_among_heads(*head, r), 0, kTileVectors);
        uint64_t shown = 0;
        for (int i = 0; i < kTileVectors; ++i)
          shown |= lanes_unequal(mask.at<Vec>(i), Vec{}) << i * kLanes;
        head->seen[r] &= shown;
        head->visible |= head->seen[r], head->common &= head->seen[r];
      }
    }
  }

  // A score of -inf hides its key.
  __attribute__((noinline)) void apply_score_mod(Head& head, int r) {
    float* const scores = head.scores + r * kTileKeys;
    const ModLine made =
        mods_.run(kScore, row_among_heads(head, r), 0, kTileVectors, {scores, kLanes});
    for (int i = 0; i < kTileVectors; ++i) {
      const Vec score = lanes_in(head.seen[r] >> i * kLanes) ? made.at<Vec>(i) : splat(-INFINITY);
      store(scores + i * kLanes, score);
      head.seen[r] &=
          ~((bit_range(0, kLanes, kLanes) ^ lanes_unequal(score, splat(-INFINITY))) << i * kLanes);
    }
    head.common &= head.seen[r];
  }

  void attend_tile(const Sight& sight, const Tile& tile, const Tile& next) {
    find_visible(sight, tile);
    if (p_.mods) apply_mask_mod(tile);
    if (p_.k_scales && next.count && !next.listed) fetch_scales(next);
    read_tile(k_, tile.k, tile.count, next.k, next.count, [&](Head& head, const Pass& pass) {
      products_.score(pass, head.queries, head.scores);
    });
    if (!p_.slopes.empty()) tile.distances(key_distances_);
    for (Head* head = heads_; head < heads_ + task_.heads; ++head)
      if (head->visible) weigh(*head, tile);
    read_tile(v_, tile.v, tile.count, next.v, next.count, [&](Head& head, const Pass& pass) {
      if (bit_range(pass.first_key, pass.stop_key, kTileKeys) & ~head.common)
        add_seen_values(head, pass);
      else
        add_values(head, pass, head.weighted);
    });
  }

  void fetch_scales(const Tile& tile) const {
    for (int64_t head = task_.kv_head; head < task_.kv_head + task_.heads; ++head)
      for (const View* scales : {&p_.k_scales, &p_.v_scales})
        fetch_bytes(scales->at(tile.page, head, tile.slot), tile.count * sizeof(float));
  }

  __attribute__((noinline)) void add_values(const Head& head, const Pass& pass, float* weighted) {
    products_.add_values(pass, head.scores, weighted);
  }

  // A hidden key's weight of 0 doesn't stop an infinity or a NaN, which then shows in every row's
  // sums. The pass is then made again for each row, with zeros for the values that it doesn't see.
  void add_seen_values(Head& head, Pass pass) {
    const int64_t dim = v_.padded, floats = task_.rows * dim;
    std::copy_n(head.weighted, floats, before_);
    add_values(head, pass, head.weighted);
    if (are_finite(head.weighted, dim)) return;
    for (int r = 0; r < task_.rows; ++r) {
      if (r == 0 || head.seen[r] != head.seen[r - 1]) {
        pass.blanked = ~head.seen[r];
        std::copy_n(before_, floats, trial_);
        add_values(head, pass, trial_);
      }
      std::copy_n(trial_ + r * dim, dim, head.weighted + r * dim);
    }
  }

  // Calls f(head, pass) for each slab of a tile's K or V, and each head that sees it.
  template <class F>
  ANYATTN_INLINE void read_tile(const DecodeOperand& x, const Places& places, int count,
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
        f(head, pass);
      }
    }
  }

  // Has a head's pass fetch the two halves of a later slab side by side. If a half lies in several
  // pieces, each key fetches one of that slab instead.
  ANYATTN_INLINE void aim(Pass& pass, const DecodeOperand& x, int h, Slab slab) {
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
      int64_t* const own = scattered_ + (pass.first_key & -slab_keys_);
      for (int j = 0; j < slab_keys_; ++j)
        own[j] = tokens[std::min(j, count - 1)] - pass.tokens.base;
      pass.scattered = scattered_;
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

  // Turns a head's scores into weights. A token's scale can be applied to its score or weight, and
  // not to each of its codes.
  void weigh(Head& head, const Tile& tile) {
    if (!p_.k_scales) return weigh_rows<false>(head, tile, nullptr, nullptr);
    if (p_.key_centers) centers_.find(static_cast<int>(&head - heads_), tile);
    float k_scales[kTileKeys], v_scales[kTileKeys];
    read_scales(p_.k_scales, p_.k.dtype, head.task.kv_head, tile, k_scales);
    read_scales(p_.v_scales, p_.v.dtype, head.task.kv_head, tile, v_scales);
    for (int j = tile.count; j < kTileKeys; ++j) k_scales[j] = v_scales[j] = 0;
    weigh_rows<true>(head, tile, k_scales, v_scales);
  }

  template <bool has_scales>
  void weigh_rows(Head& head, const Tile& tile, const float* k_scales, const float* v_scales) {
    const bool adjusted = p_.softcap || !p_.slopes.empty() || p_.bias || p_.mods;
    for (int r = 0; r < task_.rows; ++r) {
      float* const row = head.scores + r * kTileKeys;
      Vec scores[kTileVectors];
      UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) {
        scores[i] = load(row + i * kLanes);
        if (has_scales) scores[i] *= load(k_scales + i * kLanes);
      }
      if (has_scales && p_.key_centers)
        UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) scores[i] += centers_.of(r, i * kLanes);
      if (adjusted || ~head.seen[r]) {
        UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) store(row + i * kLanes, scores[i]);
        adjust_scores(head, r, tile);
        if (p_.mods && mods_.changes_scores()) apply_score_mod(head, r);
        UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) scores[i] = load(row + i * kLanes);
      }
      exponentiate(head, r, scores);
      if (p_.dropout) {
        const uint32_t word = row_word(Row(p_, head.task, r));
        UNROLLED_FOR (int i = 0; i < kTileVectors; ++i)
          scores[i] *=
              dropout_factors(p_.dropout, key_words(p_.dropout, tile.first + i * kLanes) + word);
      }
      UNROLLED_FOR (int i = 0; i < kTileVectors; ++i)
        if (has_scales) scores[i] *= load(v_scales + i * kLanes);
      if (has_scales && ~head.seen[r])  // A hidden key's scale may be NaN.
        UNROLLED_FOR (int i = 0; i < kTileVectors; ++i)
          scores[i] = lanes_in(head.seen[r] >> i * kLanes) ? scores[i] : Vec{};
      UNROLLED_FOR (int i = 0; i < kTileVectors; i += 2)
        Products::store_weights(row, i * kLanes, scores[i], scores[i + 1]);
    }
  }

  // Also hides the scores that no key was read for.
  __attribute__((noinline)) void adjust_scores(Head& head, int r, const Tile& tile) {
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
      store(scores + j, lanes_in(seen >> j) ? s : splat(-INFINITY));
    }
  }

  // All ones in each lane whose bit is set.
  static ANYATTN_INLINE Ints lanes_in(uint64_t bits) {
    return ((Bits)(1 << lane_numbers()) & static_cast<uint32_t>(bits)) != 0;
  }

  // Turns one row's scores into weights, and makes its earlier sums relative to the same maximum.
  ANYATTN_INLINE void exponentiate(Head& head, int r, Vec (&scores)[kTileVectors]) {
    Vec row_max = splat(head.row_maxes[r]), top = row_max;
    UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) top = max(top, scores[i]);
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
    UNROLLED_FOR (int i = 0; i < kTileVectors; ++i) row_sum += scores[i] = exp(scores[i] - row_max);
    head.row_sums[r] += row_sum;
  }

  const Problem& p_;
  const Task& task_;
  const DecodeOperand k_, v_;
  const int slab_keys_, lead_keys_;
  Products products_;
  const int64_t head_floats_;
  Head* const heads_;
  float* const floats_;  // what the heads point to
  int64_t scattered_[kTileKeys];
  CenterScores centers_;
  ModMachine mods_;
  float *const before_, *const trial_;  // copies of a head's `weighted`
  float* const joined_;                 // the parts so far, if the task has them all
  float key_distances_[kTileKeys];      // for ALiBi
};
