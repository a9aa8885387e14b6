// What both passes of attention's vjp share. A threadgroup *owns* 32 rows and sums their dq, or 32
// keys and sums their dk and dv, so no two add to the same sum. The keys or rows that it meets, a
// tile at a time, are its *others*.
//
// A row or a key has two vectors: the scaled q or k, whose products are scores, and d_out or v,
// whose products are the weights' gradients.

namespace anyattn {

// `Arrays`, without what only a cache has.
template <typename T>
struct VjpArrays {
  View<T> q, k, v;
  View<bool> mask, blocks;
  View<T> bias;
  View<float> wide_bias, slopes, sinks;
  View<T> d_out;       // [B, Hq, L, Dv]
  View<float> totals;  // [B, Hq, L, 3 or more], with the fields of `Totals`
  const device int32_t* settings;
  const device int32_t* tables;
  const device int64_t* plan;
};

// A row's weight is exp(score - base) / sum. Where base is -inf, the row has no gradient.
struct Totals {
  float base, sum, delta;
};

template <typename A>
inline Totals totals_of(const thread A& a, const thread Task& t, const thread Row& r) {
  if (!r.exists) return Totals{-INFINITY, 1.0f, 0.0f};
  float fields[3];
  const long start = start_of(a.totals, t.batch, r.head, t.first_token + r.query);
  read_columns<3>(fields, a.totals, start, 0, 3);
  return Totals{fields[0], fields[1], fields[2]};
}

// A vector of `width` columns, which is 0 for a row or a key that doesn't exist.
template <typename T>
struct Vector {
  View<T> array;
  long start;
  float scale;
  int width;
};

template <typename T>
struct Member {
  Vector<T> scoring, weighing;
};

template <typename T>
inline Member<T> row_member(const thread VjpArrays<T>& a, const thread Task& t,
                            const thread Row& r) {
  const long d_out_start = start_of(a.d_out, t.batch, r.head, t.first_token + r.query);
  return Member<T>{{a.q, query_start(a, t, r.head, r.query), t.scale, r.exists ? t.head_dim : 0},
                   {a.d_out, d_out_start, 1.0f, r.exists ? t.value_dim : 0}};
}

template <typename T>
inline Member<T> key_member(const thread VjpArrays<T>& a, const thread Task& t, int key) {
  const Slot slot = slot_of(a, t, key);
  const bool is_held = key < t.stop_key;
  return Member<T>{{a.k, slot_start(a.k, t, slot), 1.0f, is_held ? t.head_dim : 0},
                   {a.v, slot_start(a.v, t, slot), 1.0f, is_held ? t.value_dim : 0}};
}

// A threadgroup's memory, and this thread's part in filling it.
struct Tiles {
  threadgroup float* scoring;
  threadgroup float* weighing;
  Pad pad;
  int other, sharer;  // which line of a tile it copies, and which share of that
};

template <int WIDTH>
inline Tiles tiles_in(threadgroup float* tiles, threadgroup float* pads, int simdgroup, int lane) {
  typedef Tiling<WIDTH> Sizes;
  constexpr int SHARERS = int(THREADS) / int(Sizes::KEYS), PITCH = Sizes::PAD_PITCH;
  threadgroup float* own = pads + simdgroup * int(Sizes::PAD_FLOATS);
  const int copier = simdgroup * int(LANES) + lane;
  return Tiles{tiles, tiles + int(Sizes::TILE_FLOATS),
               Pad{own, own + lane / 4 * PITCH, PITCH, lane % 4}, copier / SHARERS,
               copier % SHARERS};
}

// This thread's share of its line of a tile. The result isn't finite if an entry isn't.
template <int WIDTH, typename T>
inline float copy_other(threadgroup float* tile, const thread Tiles& tiles,
                        const thread Vector<T>& x, int column) {
  constexpr int SHARERS = int(THREADS) / int(Tiling<WIDTH>::KEYS);
  return copy_token<WIDTH, SHARERS>(tile + tiles.other * int(Tiling<WIDTH>::TILE_PITCH),
                                    tiles.sharer, x.array, x.start, x.scale, column, x.width);
}

template <int WIDTH>
inline void keep_other_finite(threadgroup float* tile, const thread Tiles& tiles) {
  constexpr int SHARERS = int(THREADS) / int(Tiling<WIDTH>::KEYS);
  keep_finite<WIDTH, SHARERS>(tile + tiles.other * int(Tiling<WIDTH>::TILE_PITCH), tiles.sharer);
}

template <int WIDTH, typename T>
inline void load_own(thread Matrix* matrices, const thread Tiles& tiles, const thread Vector<T>& x,
                     int column) {
  load_vectors<WIDTH>(matrices, tiles.pad, x.array, x.start, x.scale, column, x.width);
}

// Gives this lane's share of both kinds of products. `held` has the owned's two vectors, unless
// this is the first tile. It leaves in the tiles the others' columns that the task sums, with 0 for
// an entry that isn't finite: that has spoilt the products already, wherever it is seen.
template <int WIDTH, typename T>
inline void multiply_others(thread float* products, thread float* d_weights, thread Matrix* held,
                            const thread Tiles& tiles, const thread Task& t,
                            const thread Member<T>& own, const thread Member<T>& other,
                            bool is_first) {
  const int widest = metal::max(t.head_dim, t.value_dim);
  float copied = 0.0f;
  for (int column = 0; column < widest; column += WIDTH) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tiles are free.
    copied = copy_other<WIDTH>(tiles.scoring, tiles, other.scoring, column) +
             copy_other<WIDTH>(tiles.weighing, tiles, other.weighing, column);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tiles hold the others.
    if (is_first || widest > WIDTH) {
      load_own<WIDTH>(held, tiles, own.scoring, column);
      load_own<WIDTH>(held + WIDTH / 8, tiles, own.weighing, column);
    }
    multiply_keys<WIDTH>(products, tiles.pad, held, tiles.scoring);
    multiply_keys<WIDTH>(d_weights, tiles.pad, held + WIDTH / 8, tiles.weighing);
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every product is made.
  if (widest > WIDTH) {
    copied = copy_other<WIDTH>(tiles.scoring, tiles, other.scoring, t.first_column) +
             copy_other<WIDTH>(tiles.weighing, tiles, other.weighing, t.first_column);
  }
  if (!is_finite(copied)) {
    keep_other_finite<WIDTH>(tiles.scoring, tiles);
    keep_other_finite<WIDTH>(tiles.weighing, tiles);
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tiles hold what is summed.
}

struct PairGradient {
  float of_product;
  float weight;  // that multiplied v
};

template <typename A>
inline PairGradient gradient_of(const thread A& a, const thread Task& t, const thread Row& r,
                                const thread Totals& totals, int key, float product,
                                float d_weight) {
  const float score = totals.base == -INFINITY ? -INFINITY : score_of(a, t, r, key, product);
  if (score == -INFINITY) return PairGradient{0.0f, 0.0f};
  const float weight = weight_of(score, totals.base) / totals.sum;
  const float kept = after_dropout(a, t, r, key, 1.0f);
  const float ratio = t.softcap != 0.0f ? metal::precise::tanh(product / t.softcap) : 0.0f;
  float slope = (1.0f - ratio) * (1.0f + ratio);
  if (HAS_MODS != 0) slope *= mod_slope(mod_pair(a, t, r, key), unmodded_score(a, t, r, key, product));
  return PairGradient{weight * (d_weight * kept - totals.delta) * slope, weight * kept};
}

// sums += factors . tile, given this lane's share of the factors.
template <int WIDTH>
inline void accumulate(thread Matrix* sums, const thread Pad& pad, const thread float* factors,
                       const threadgroup float* tile) {
  constexpr int OTHERS = Tiling<WIDTH>::KEYS;
  UNROLLED for (int j = 0; j < OTHERS / 4; ++j) pad.row[OTHERS / 4 * pad.part + j] = factors[j];
  Matrix matrices[OTHERS / 8];
  from_pad<OTHERS / 8>(pad, matrices);
  multiply_values<WIDTH>(sums, matrices, tile);
}

// Writes the task's columns of a gradient, for this lane's row or key, whose size is `width`.
template <int WIDTH, typename T>
inline void write_gradient(device T* gradient, long index, int width, bool exists,
                           thread Matrix* sums, const thread Pad& pad, const thread Task& t,
                           float scale) {
  UNROLLED for (int i = 0; i < WIDTH / 16; ++i) {
    to_pad<2>(pad, sums + 2 * i);
    for (int j = 4 * pad.part; j < 4 * pad.part + 4; ++j) {
      const int column = t.first_column + 16 * i + j;
      if (exists && column < width) {
        gradient[index * width + column] = static_cast<T>(pad.row[j] * scale);
      }
    }
  }
}

}  // namespace anyattn
