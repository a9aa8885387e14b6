// The masking and softmax that the kernels for many rows share. Rows lie along the vector lanes, so
// a softmax needs no horizontal sums, and matmuls multiply whole vectors by single entries of K or
// V.
//
// A task's rows are cut into blocks. Each tile of K and V is converted once, then serves every
// block from cache. A block's queries, scores and sums are all stored as [n][kBlockRows].
class RowBlocks {
 public:
  static constexpr int kVectors = BlockProducts::kVectors, kSteps = BlockProducts::kSteps;
  static constexpr int kBlockRows = BlockProducts::kBlockRows;

 protected:
  static constexpr int kScoreFloats = kTileKeys * kBlockRows;

  RowBlocks(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        blocks_(static_cast<int>(ceil_div(task.rows, kBlockRows))),
        products_(p, task, blocks_, scratch),
        head_dim_(products_.head_dim),
        value_dim_(products_.value_dim),
        queries_(scratch.take(lane_floats(head_dim_))),
        row_maxes_(scratch.take(lane_floats(1))),
        row_sums_(scratch.take(lane_floats(1))),
        scores_(scratch.take(kScoreFloats)),
        mods_(p, task.rows, true, scratch),
        unmodded_(scratch.take(p.mods && p.dq ? kScoreFloats : 0)),
        staging_(scratch.take(kLanes * std::max(head_dim_, value_dim_))),
        bias_(scratch.take(p.bias ? kScoreFloats : 0)),
        row_words_(scratch.take(p.dropout ? lane_floats(1) : 0)),
        sights_(reinterpret_cast<Sight*>(scratch.take(blocks_ * sizeof(Sight) / sizeof(float)))) {}

  int rows_of(int block) const { return std::min(kBlockRows, task_.rows - block * kBlockRows); }

  // Storage of [block][dim][kBlockRows]: its size, and where a block starts.
  int64_t lane_floats(int64_t dim) const { return blocks_ * dim * kBlockRows; }
  static float* block_of(float* storage, int block, int64_t dim) {
    return storage + block * dim * kBlockRows;
  }

  // Fills storage of `dim`, which is padded, with what read(index, row, to) gives for each row.
  template <class Read>
  void rows_to_lanes(float* storage, int64_t dim, Read read) {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane, ++row) {
        if (first + lane < task_.rows)
          read(first + lane, row, staging_ + lane * dim);
        else
          std::memset(staging_ + lane * dim, 0, dim * sizeof(float));
      }
      float* lanes = block_of(storage, first / kBlockRows, dim) + first % kBlockRows;
      for (int64_t d = 0; d < dim; d += kLanes)
        transpose(staging_ + d, dim, lanes + d * kBlockRows, kBlockRows);
    }
  }

  // Makes such storage an operand of `dot`.
  void lanes_to_terms(float* storage, int64_t dim, int64_t count) {
    for (int block = 0; block < blocks_; ++block) {
      float* lanes = block_of(storage, block, dim);
      Terms::across(lanes, 0, count, round_up(rows_of(block), kLanes), kBlockRows, lanes);
    }
  }

  // Calls write(index, row, from) for each row of the storage.
  template <class Write>
  void lanes_to_rows(float* storage, int64_t dim, Write write) {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      const float* lanes = block_of(storage, first / kBlockRows, dim) + first % kBlockRows;
      for (int64_t d = 0; d < dim; d += kLanes)
        transpose(lanes + d * kBlockRows, kBlockRows, staging_ + d, dim);
      for (int i = first; i < std::min(first + kLanes, task_.rows); ++i, ++row)
        write(i, row, staging_ + (i - first) * dim);
    }
  }

  void start_softmax() {
    rows_to_lanes(queries_, head_dim_,
                  [&](int, const Row& row, float* to) { products_.query_of(row, to); });
    lanes_to_terms(queries_, head_dim_, p_.head_dim);
    std::fill_n(row_maxes_, lane_floats(1), kLowestMax);
    std::fill_n(row_sums_, lane_floats(1), 0.f);
    for (int block = 0; block < blocks_; ++block)
      new (sights_ + block) Sight(p_, task_, block * kBlockRows, rows_of(block));
    if (p_.dropout) fill_lanes(row_words_, row_word);
    if (p_.mods) mods_.start_task(task_);
  }

  // For each tile that any row sees: start(tile); then step(n, block, tile, keys) for each block
  // that sees it, with n its number of vectors, as a constant; then finish(tile).
  template <class Start, class Step, class Finish>
  ANYATTN_INLINE void for_each_tile(StopCheck& stop_check, Start start, Step step, Finish finish) {
    for (TileWalk walk(p_, task_); walk.tile().count && !stop_check.stopped(); walk.advance()) {
      const Tile& tile = walk.tile();
      bool packed = false;
      for (int block = 0; block < blocks_; ++block) {
        uint64_t visible = find_visible(block, tile);
        if (visible && p_.mods) visible = apply_mask_mod(block, tile, visible);
        if (!visible) continue;
        seen_.keys = KeySpan(visible);
        if (!packed) pack(tile, walk.next()), start(tile);
        packed = true;
        if (p_.bias)
          block + 1 < blocks_ ? queue_biases(block + 1, tile) : queue_biases(0, walk.next());
        with_constant<kVectors>(static_cast<int>(ceil_div(rows_of(block), kLanes)),
                                [&](auto n) { step(n, block, tile, seen_.keys); });
      }
      if (packed) finish(tile);
    }
  }
  static void nothing(const Tile&) {}

  // Finds each row's maximum and sum alone.
  void sum_rows(StopCheck& stop_check) {
    const auto step = [&](auto n, int block, const Tile& tile, KeySpan keys) {
      Vec decay[n.value];
      score<n.value>(block, tile, keys);
      exponentiate<n.value>(block, keys, decay);
    };
    for_each_tile(stop_check, nothing, step, nothing);
  }

  // Leaves a block's scores in `scores_`, with -inf for hidden keys. Under a softcap, `cap_slopes`
  // gets its derivative unless it is null.
  template <int N>
  void score(int block, const Tile& tile, KeySpan keys, float* cap_slopes = nullptr) {
    products_.dot_keys<N>(block_of(queries_, block, head_dim_), keys, scores_);
    if (p_.softcap) cap_scores(N, keys, cap_slopes);
    if (!p_.slopes.empty()) add_alibi(N, block, tile, keys);
    if (p_.bias) add_bias(N, keys);
    if (p_.mods && mods_.changes_scores()) apply_score_mod(N, block, keys);
    hide(scores_, N, keys, -INFINITY);
  }

  // Calls f(first lane, places, factors) for each float that the mods load, and then
  // finish(first lane, slopes).
  template <class F, class Finish>
  ANYATTN_INLINE void for_mod_slopes(int vectors, int block, KeySpan keys, F f, Finish finish) {
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const auto each = [&](ModLine places, ModLine factors) { f(lane, places, factors); };
      finish(lane, mods_.run_slopes(block * kBlockRows + lane, keys.first, keys.stop,
                                    {unmodded_ + lane, kBlockRows}, each));
    }
  }

  // Puts `value` wherever a row doesn't see a key.
  void hide(float* tile, int vectors, KeySpan keys, float value) {
    if (!seen_.hides_any(keys.first, keys.stop)) return;
    map_tile(tile, vectors, keys, [&](Vec x, int j, int lane) {
      return (load<Bits>(seen_.by_row[j / 32] + lane) & 1u << j % 32) != 0 ? x : splat(value);
    });
  }

  // Replaces each vector of a tile with f(vector, key, first lane).
  template <class F>
  static ANYATTN_INLINE void map_tile(float* tile, int vectors, KeySpan keys, F f) {
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first; j < keys.stop; ++j)
        store(tile + j * kBlockRows + lane, f(load(tile + j * kBlockRows + lane), j, lane));
  }

  // A function of a key and a first lane, which gives the factors of dropout for a block's weights.
  auto dropout_of(int block) const {
    return [dropout = p_.dropout, rows = row_words_ + block * kBlockRows, keys = key_words_](
               int j, int lane) {
      return dropout_factors(dropout, load<Bits>(rows + lane) + keys[j]);
    };
  }

  void drop(float* tile, int vectors, int block, KeySpan keys) {
    map_tile(tile, vectors, keys, [factors = dropout_of(block)](Vec x, int j, int lane) {
      return x * factors(j, lane);
    });
  }

  // One step of the online softmax: turns scores into weights. `decay` is what earlier sums must
  // be multiplied by.
  template <int N>
  void exponentiate(int block, KeySpan keys, Vec* decay) {
    float *row_maxes = row_maxes_ + block * kBlockRows, *row_sums = row_sums_ + block * kBlockRows;
    float *first = scores_ + keys.first * kBlockRows, *stop = scores_ + keys.stop * kBlockRows;
    Vec row_max[N], row_sum[N] = {};
    UNROLLED_FOR (int n = 0; n < N; ++n) row_max[n] = load(row_maxes + n * kLanes);
    for (const float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) row_max[n] = max(row_max[n], load(scores + n * kLanes));
    for (float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) {
        const Vec weight = exp(load(scores + n * kLanes) - row_max[n]);
        store(scores + n * kLanes, weight);
        row_sum[n] += weight;
      }
    UNROLLED_FOR (int n = 0; n < N; ++n) {
      decay[n] = exp(load(row_maxes + n * kLanes) - row_max[n]);
      store(row_maxes + n * kLanes, row_max[n]);
      store(row_sums + n * kLanes, fma(load(row_sums + n * kLanes), decay[n], row_sum[n]));
    }
  }

  const Problem& p_;
  const Task& task_;
  const int blocks_;
  BlockProducts products_;
  const int64_t head_dim_, value_dim_;  // padded
  float *const queries_, *const row_maxes_, *const row_sums_;
  float* const scores_;
  ModMachine mods_;
  float* const unmodded_;     // for the derivatives: the scores that went into the mods
  BlockProducts::Seen seen_;  // of the block and the tile at hand
  const Vec no_decay_[kVectors] = {splat(1), splat(1), splat(1)};

 private:
  void pack(const Tile& tile, const Tile& next) {
    products_.pack(tile, next);
    if (!p_.slopes.empty()) tile.distances(key_distances_);
    for (int j = 0; p_.dropout && j < tile.count; j += kLanes) {
      const Bits words = key_words(p_.dropout, tile.first + j);
      std::memcpy(key_words_ + j, &words, sizeof words);
    }
  }

  // The keys that any of the block's rows sees. Fills the rest of `seen_`.
  uint64_t find_visible(int block, const Tile& tile) {
    const Sight::Verdict verdict = sights_[block].of(tile);
    seen_.by_all = verdict.all;
    if (!verdict.any) return 0;
    const KeySpan keys(verdict.any);
    const bool hides_none = verdict.all == bit_range(keys.first, keys.stop, kTileKeys);
    if (hides_none && !p_.mask && (!p_.bias || read_finite_bias(block, tile))) return verdict.any;

    uint64_t any = 0, all = ~uint64_t{0};
    Row row(p_, task_, block * kBlockRows);
    for (int lane = 0, rows = rows_of(block); lane < rows; ++lane, ++row) {
      const uint64_t seen = visible_keys(row, tile, p_.bias ? bias_ + lane * kTileKeys : nullptr);
      seen_.by_row[0][lane] = static_cast<uint32_t>(seen);
      seen_.by_row[1][lane] = static_cast<uint32_t>(seen >> 32);
      any |= seen;
      all &= seen;
    }
    seen_.by_all = all;
    return any;
  }

  // Hides the pairs for which shows(first lane) has a false. It gives the keys that a row still
  // sees.
  template <class F>
  ANYATTN_INLINE uint64_t narrow_seen(int block, KeySpan keys, F shows) {
    const bool hid_any = seen_.hides_any(keys.first, keys.stop);
    Bits any[2] = {}, hidden[2] = {};
    for (int lane = 0, rows = rows_of(block); lane < rows; lane += kLanes) {
      const auto line = shows(lane);
      const Bits is_row = (Bits)(lane_numbers() < rows - lane);
      for (int half = 0; half < 2; ++half) {
        Bits bits = {};
        for (int j = std::max(keys.first, 32 * half); j < std::min(keys.stop, 32 * half + 32); ++j)
          bits |= (Bits)line(j) & 1u << j % 32;
        if (hid_any) bits &= load<Bits>(seen_.by_row[half] + lane);
        std::memcpy(seen_.by_row[half] + lane, &bits, sizeof bits);
        any[half] |= bits & is_row, hidden[half] |= ~bits & is_row;
      }
    }
    const auto joined = [](const Bits* halves) {
      uint64_t bits = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        bits |= halves[0][lane] | uint64_t{halves[1][lane]} << 32;
      return bits;
    };
    seen_.by_all = ~joined(hidden);
    return joined(any);
  }

  __attribute__((noinline)) uint64_t apply_mask_mod(int block, const Tile& tile, uint64_t visible) {
    mods_.start_tile(tile);
    if (!p_.mods.has_mask()) return visible;
    const KeySpan keys(visible);
    return narrow_seen(block, keys, [&](int lane) {
      const ModLine mask = mods_.run(kMask, block * kBlockRows + lane, keys.first, keys.stop);
      return [mask](int j) { return mask.at(j); };
    });
  }

  // A score of -inf hides its key.
  __attribute__((noinline)) void apply_score_mod(int vectors, int block, KeySpan keys) {
    if (p_.dq)
      std::copy(scores_ + keys.first * kBlockRows, scores_ + keys.stop * kBlockRows,
                unmodded_ + keys.first * kBlockRows);
    Ints hides = {};
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const ModLine given = {scores_ + lane, kBlockRows};
      const ModLine made =
          mods_.run(kScore, block * kBlockRows + lane, keys.first, keys.stop, given);
      for (int j = keys.first; j < keys.stop; ++j) {
        const Vec score = made.at<Vec>(j);
        hides |= score == -INFINITY;
        store(given.data + j * kBlockRows, score);
      }
    }
    if (!any_lane(hides)) return;
    narrow_seen(block, keys, [&](int lane) {
      return
          [scores = scores_ + lane](int j) { return load(scores + j * kBlockRows) != -INFINITY; };
    });
  }

  // A quicker way to fill `bias_`, for the usual whole tile that hides no key. False for any other.
  bool read_finite_bias(int block, const Tile& tile) {
    const View& bias = p_.bias;
    if (p_.extra_bias || bias.dtype == Dtype::kFloat64 || !bytes_to_fetch(bias, 1) ||
        tile.count < kTileKeys)
      return false;
    Ints hides = {};
    with_dtype(bias.dtype, [&](auto dtype) {
      Row row(p_, task_, block * kBlockRows);
      for (float *to = bias_, *stop = to + rows_of(block) * kTileKeys; to < stop;
           to += kTileKeys, ++row) {
        const char* from = row.in(bias, tile.first);
        UNROLLED_FOR (int j = 0; j < kTileKeys; j += kLanes) {
          const Vec x = load_as_float<dtype.value>(from + j * item_size(dtype.value));
          store(to + j, x);
          hides |= x == -INFINITY;
        }
      }
    });
    return !lanes_unequal((Vec)hides, Vec{});
  }

  // Gives each row's lane the 32 bits of f(row), and the spare lanes 0.
  template <class F>
  void fill_lanes(float* lanes, F f) {
    std::fill_n(lanes, lane_floats(1), 0.f);
    Row row(p_, task_, 0);
    for (int i = 0; i < task_.rows; ++i, ++row) {
      const auto value = f(row);
      std::memcpy(lanes + i, &value, sizeof(float));
    }
  }

  // A tile's part of a bias is a short run in each of many rows, which no processor foresees. So
  // one block's products fetch the next block's part.
  void queue_biases(int block, const Tile& tile) {
    products_.biases_ahead.clear();
    if (!tile.count || !sights_[block].of(tile).any) return;
    for (const View* view : {&p_.bias, &p_.extra_bias, &p_.d_bias}) {
      const int64_t bytes = bytes_to_fetch(*view, tile.count);
      if (!bytes || !view->strides[2]) continue;
      Row row(p_, task_, block * kBlockRows);
      for (int lane = 0; lane < rows_of(block); ++lane, ++row)
        products_.biases_ahead.add(row.in(*view, tile.first), bytes);
    }
  }

  void cap_scores(int vectors, KeySpan keys, float* slopes) {
    const float cap = p_.softcap;
    map_tile(scores_, vectors, keys, [&](Vec s, int j, int lane) {
      const Vec ratio = tanh(s * (1 / cap));
      if (slopes) store(slopes + j * kBlockRows + lane, fma(ratio, -ratio, splat(1)));
      return ratio * cap;
    });
  }

  void add_alibi(int vectors, int block, const Tile& tile, KeySpan keys) {
    float slopes[kBlockRows] = {}, positions[kBlockRows] = {};
    Row row(p_, task_, block * kBlockRows);
    for (int lane = 0; lane < rows_of(block); ++lane, ++row) {
      slopes[lane] = -row.slope();
      positions[lane] = static_cast<float>(row.position - tile.position(0));
    }
    map_tile(scores_, vectors, keys, [&](Vec s, int j, int lane) {
      return fma(load(slopes + lane), abs(load(positions + lane) - key_distances_[j]), s);
    });
  }

  // Rows that see no key have stale entries in `bias_`, but all their scores are then hidden.
  __attribute__((flatten)) void add_bias(int vectors, KeySpan keys) {
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first / kLanes * kLanes; j < keys.stop; j += kLanes) {
        float by_key[kLanes * kLanes], *scores = scores_ + j * kBlockRows + lane;
        transpose(bias_ + lane * kTileKeys + j, kTileKeys, by_key, kLanes);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i)
          store(scores + i * kBlockRows, load(scores + i * kBlockRows) + load(by_key + i * kLanes));
      }
  }

  float* const staging_;            // kLanes rows, on their way into or out of the lanes
  float* const bias_;               // [row][key]
  float* const row_words_;          // for dropout; these are integers
  Sight* const sights_;             // of each block
  float key_distances_[kTileKeys];  // for ALiBi
  uint32_t key_words_[kTileKeys];   // for dropout
};
