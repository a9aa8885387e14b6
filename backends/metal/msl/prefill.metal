// Fused attention for many rows, on 8x8 matrices of float.
//
// A threadgroup has four simdgroups, each with 8 rows whose queries and sums stay in its matrices.
// All four copy a tile of K, and then of V, into threadgroup memory, as floats. A matrix is opaque,
// so single elements are reached through the simdgroup's own *pad*, where a row has four lanes.
//
// A matrix product would carry inf or NaN in V to the rows that don't see it, as 0 times it. So the
// tile holds 0 in its place, and a task that has met such an entry adds those in a second pass.
//
// WIDTH, a multiple of 16, is how many columns of Q and K are held at once.

namespace anyattn {

enum { SIMDGROUPS = 4, ROWS = 8 * SIMDGROUPS, THREADS = LANES * SIMDGROUPS };

template <int WIDTH>
struct Tiling {
  enum {
    KEYS = WIDTH <= 64 ? 32 : 16,
    COLUMNS = WIDTH < 128 ? WIDTH : 128,  // of V; more would not fit in registers
    TILE_PITCH = WIDTH + 4,               // the excess spreads rows over memory banks
    PAD_PITCH = KEYS + 4,
    TILE_FLOATS = KEYS * TILE_PITCH,
    PAD_FLOATS = 8 * PAD_PITCH
  };
};

typedef metal::simdgroup_float8x8 Matrix;

struct Pad {
  threadgroup float* start;
  threadgroup float* row;  // this lane's
  int pitch;
  int part;  // which quarter of the row is this lane's
};

// Of a row's four lanes.
inline float sum_over_row(float x) {
  x += metal::simd_shuffle_xor(x, ushort(1));
  return x + metal::simd_shuffle_xor(x, ushort(2));
}

template <int N>
inline void clear(thread Matrix* matrices) {
  UNROLLED for (int i = 0; i < N; ++i) {
    matrices[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
}

// N matrices side by side, for the lanes to read.
template <int N>
inline void to_pad(const thread Pad& pad, thread Matrix* matrices) {
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Earlier reads are over.
  UNROLLED for (int i = 0; i < N; ++i) {
    metal::simdgroup_store(matrices[i], pad.start + 8 * i, ulong(pad.pitch));
  }
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The pad holds the matrices.
}

// N matrices side by side, from what the lanes wrote.
template <int N>
inline void from_pad(const thread Pad& pad, thread Matrix* matrices) {
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every lane has written.
  UNROLLED for (int i = 0; i < N; ++i) {
    metal::simdgroup_load(matrices[i], pad.start + 8 * i, ulong(pad.pitch));
  }
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The pad is free.
}

template <int WIDTH, typename A>
inline void load_queries(thread Matrix* queries, const thread Pad& pad, const thread A& a,
                         const thread Task& t, const thread Row& r, int first_column) {
  UNROLLED for (int i = 0; i < WIDTH / 16; ++i) {
    float x[4];
    read_query(x, a, t, r, first_column + 16 * i + 4 * pad.part);
    UNROLLED for (int j = 0; j < 4; ++j) pad.row[4 * pad.part + j] = x[j];
    from_pad<2>(pad, queries + 2 * i);
  }
}

inline bool is_finite(float x) { return metal::fabs(x) < INFINITY; }

// This thread's share of one line of the tile: COLUMNS of a token, with zeros from `width` on.
// The result is their sum, which isn't finite if one of them isn't.
template <int COLUMNS, int SHARERS, typename E>
inline float copy_token(threadgroup float* line, int sharer, const thread View<E>& x, long start,
                        float scale, int first_column, int width) {
  float sum = 0.0f;
  UNROLLED for (int i = 0; i < COLUMNS; i += 4 * SHARERS) {
    const int column = i + 4 * sharer;
    if (column < COLUMNS) {
      float values[4];
      read_columns<4>(values, x, start, first_column + column, width);
      UNROLLED for (int j = 0; j < 4; ++j) {
        line[column + j] = values[j] * scale;
        sum += values[j] * scale;
      }
    }
  }
  return sum;
}

// Puts 0 in place of inf and NaN, in the same share of a line.
template <int COLUMNS, int SHARERS>
inline void keep_finite(threadgroup float* line, int sharer) {
  for (int column = 4 * sharer; column < COLUMNS; column += 4 * SHARERS) {
    for (int j = column; j < column + 4; ++j) line[j] = is_finite(line[j]) ? line[j] : 0.0f;
  }
}

// The second pass. It overwrites those of this lane's outputs that an inf or a NaN in the V of a
// visible key reaches. A positive weight doesn't change such an entry, so no score is needed.
template <int COLUMNS, typename A>
inline void write_non_finite(const thread A& a, const thread Task& t, const thread Row& r, int part,
                             float row_sum) {
  float sums[COLUMNS / 4] = {};
  const int first_column = t.first_column + 4 * part;
  for (int key = t.first_key; key < t.stop_key; ++key) {
    if (score_of(a, t, r, key, 0.0f) == -INFINITY) continue;
    const Slot slot = slot_of(a, t, key);
    const float scale = scale_of(a.v_scales, t, slot), weight = after_dropout(a, t, r, key, 1.0f);
    for (int i = 0; i < COLUMNS / 16; ++i) {
      float v[4];
      read_columns<4>(v, a.v, slot_start(a.v, t, slot), first_column + 16 * i, t.value_dim);
      for (int j = 0; j < 4; ++j) {
        if (!is_finite(v[j] * scale)) sums[4 * i + j] += weight * (v[j] * scale);
      }
    }
  }
  for (int i = 0; i < COLUMNS / 4; ++i) {
    if (sums[i] != 0.0f) write_sum(a, t, r, first_column + i / 4 * 16 + i % 4, sums[i], row_sum);
  }
}

// Adds this lane's share of queries . tile^T to `dots`. A long head is summed in two halves, since
// rounding piles up over more than 128 terms.
template <int WIDTH>
inline void multiply_keys(thread float* dots, const thread Pad& pad, thread Matrix* queries,
                          const threadgroup float* tile) {
  constexpr int KEYS = Tiling<WIDTH>::KEYS, PITCH = Tiling<WIDTH>::TILE_PITCH;
  constexpr int STEPS = WIDTH <= 128 ? WIDTH / 8 : WIDTH / 16;
  UNROLLED for (int first = 0; first < WIDTH / 8; first += STEPS) {
    Matrix products[KEYS / 8];
    clear<KEYS / 8>(products);
    UNROLLED for (int d = first; d < first + STEPS; ++d) {
      UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
        Matrix keys;
        metal::simdgroup_load(keys, tile + 8 * j * PITCH + 8 * d, ulong(PITCH), ulong2{0, 0}, true);
        metal::simdgroup_multiply_accumulate(products[j], queries[d], keys, products[j]);
      }
    }
    to_pad<KEYS / 8>(pad, products);
    UNROLLED for (int j = 0; j < KEYS / 4; ++j) dots[j] += pad.row[KEYS / 4 * pad.part + j];
  }
}

// Adds to this lane's share of `dots` what the keys' centers do. `run` is the latest one met. The
// runs are taken backward, as the tiles are, so that each one's shift is computed once.
template <int KEYS, typename A>
inline void add_centers(thread float* dots, thread CenterRun& run, const thread A& a,
                        const thread Task& t, const thread Row& r, int first_key, int part) {
  const int last_key = metal::min(first_key + KEYS, t.stop_key) - 1;
  for (int key = last_key; key >= first_key; key = run.first - 1) {
    if (!has_key(run, key)) {
      run = run_of(a, t, key);
      run.shift = sum_over_row(shift_term(a, t, r, run.center, part, 4));
    }
    UNROLLED for (int j = 0; j < KEYS / 4; ++j) {
      if (has_key(run, first_key + KEYS / 4 * part + j)) dots[j] += run.shift;
    }
  }
}

// sums += weights . tile
template <int WIDTH>
inline void multiply_values(thread Matrix* sums, thread Matrix* weights,
                            const threadgroup float* tile) {
  constexpr int KEYS = Tiling<WIDTH>::KEYS, PITCH = Tiling<WIDTH>::TILE_PITCH;
  constexpr int COLUMNS = Tiling<WIDTH>::COLUMNS;
  UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
    UNROLLED for (int d = 0; d < COLUMNS / 8; ++d) {
      Matrix values;
      metal::simdgroup_load(values, tile + 8 * j * PITCH + 8 * d, ulong(PITCH));
      metal::simdgroup_multiply_accumulate(sums[d], weights[j], values, sums[d]);
    }
  }
}

// Each row by its own factor. A diagonal matrix would spread one row's NaN to the other seven.
template <int COLUMNS>
inline void rescale(thread Matrix* sums, const thread Pad& pad, float factor) {
  UNROLLED for (int i = 0; i < COLUMNS / 16; ++i) {
    to_pad<2>(pad, sums + 2 * i);
    UNROLLED for (int j = 0; j < 4; ++j) pad.row[4 * pad.part + j] *= factor;
    from_pad<2>(pad, sums + 2 * i);
  }
}

// `spoiled` says, for each thread, whether it has met a V that isn't finite.
template <int WIDTH, typename A>
inline void prefill(const thread A& a, threadgroup float* tile, threadgroup float* pads,
                    threadgroup bool* spoiled, uint3 place, int simdgroup, int lane) {
  typedef Tiling<WIDTH> Sizes;
  constexpr int KEYS = Sizes::KEYS, COLUMNS = Sizes::COLUMNS, PAD_PITCH = Sizes::PAD_PITCH;
  constexpr int KEYS_EACH = KEYS / 4, SHARERS = int(THREADS) / KEYS;

  if (has_span(a.plan, place)) {
    merge_span<COLUMNS, SIMDGROUPS>(a.plan, a.earlier, a.out, a.lse, place, simdgroup, lane);
    return;
  }
  const Task t = task_of(a, place, ROWS, KEYS, COLUMNS);
  const Row r = row_of(a, t, 8 * simdgroup + lane / 4);
  CenterRun run = no_run();
  // Each simdgroup asks all 32 rows whether they see a tile, so all four agree without a barrier.
  const Row scout = row_of(a, t, lane);
  const bool has_rows = metal::simd_any(r.exists);  // If not, the simdgroup only helps to copy.
  threadgroup float* own_pad = pads + simdgroup * int(Sizes::PAD_FLOATS);
  const Pad pad = {own_pad, own_pad + lane / 4 * PAD_PITCH, PAD_PITCH, lane % 4};
  const int copier = simdgroup * int(LANES) + lane;
  threadgroup float* line = tile + copier / SHARERS * int(Sizes::TILE_PITCH);
  spoiled[copier] = false;

  Matrix queries[WIDTH / 8], sums[COLUMNS / 8];
  clear<WIDTH / 8>(queries);
  clear<COLUMNS / 8>(sums);
  float row_max = sink_of(a, t, r);  // What weights are relative to.
  float row_sum = pad.part == 0 ? weight_of(row_max, row_max) : 0.0f;  // Of this lane's keys.

  // Backward, since the nearest keys tend to score highest, and always do under a steep ALiBi.
  int done = 0;
  for (int index = pieces_in(t.stop_key - t.first_key, KEYS) - 1; index >= 0; --index) {
    const int first_key = t.first_key + index * KEYS;
    if (is_sparse(t) && !metal::simd_any(may_see(a, t, scout, first_key, first_key + KEYS))) {
      continue;
    }
    const bool is_first = done++ == 0;
    const Slot slot = slot_of(a, t, first_key + copier / SHARERS);
    const bool is_held = first_key + copier / SHARERS < t.stop_key;

    float scores[KEYS_EACH] = {};
    for (int column = 0; column < t.head_dim; column += WIDTH) {
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tile is free for K.
      copy_token<WIDTH, SHARERS>(line, copier % SHARERS, a.k, slot_start(a.k, t, slot),
                                 scale_of(a.k_scales, t, slot), column, is_held ? t.head_dim : 0);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tile holds K.
      if (has_rows) {
        if (is_first || t.head_dim > WIDTH) load_queries<WIDTH>(queries, pad, a, t, r, column);
        multiply_keys<WIDTH>(scores, pad, queries, tile);
      }
    }

    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tile is free for V.
    const float copied = copy_token<COLUMNS, SHARERS>(
        line, copier % SHARERS, a.v, slot_start(a.v, t, slot), scale_of(a.v_scales, t, slot),
        t.first_column, is_held ? t.value_dim : 0);
    if (!is_finite(copied)) {
      keep_finite<COLUMNS, SHARERS>(line, copier % SHARERS);
      spoiled[copier] = true;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The tile holds V.
    if (!has_rows) continue;

    if (t.given & GIVEN_CENTERS) add_centers<KEYS>(scores, run, a, t, r, first_key, pad.part);
    float top = row_max;
    UNROLLED for (int j = 0; j < KEYS_EACH; ++j) {
      const int column = KEYS_EACH * pad.part + j;
      scores[j] = score_of(a, t, r, first_key + column, scores[j]);
      top = metal::fmax(top, scores[j]);
    }
    // Rescaling is dear, and weights up to e^4 do no harm, so the maximum is let lag by that much.
    if (metal::simd_any(top > row_max + 4.0f)) {
      top = metal::fmax(top, metal::simd_shuffle_xor(top, ushort(1)));
      top = metal::fmax(top, metal::simd_shuffle_xor(top, ushort(2)));
      const float factor = weight_of(row_max, top);
      row_max = top;
      row_sum *= factor;
      if (!is_first) rescale<COLUMNS>(sums, pad, factor);
    }
    UNROLLED for (int j = 0; j < KEYS_EACH; ++j) {
      const int column = KEYS_EACH * pad.part + j;
      const float weight = weight_of(scores[j], row_max);
      row_sum += weight;
      pad.row[column] = after_dropout(a, t, r, first_key + column, weight);
    }
    Matrix weights[KEYS / 8];
    from_pad<KEYS / 8>(pad, weights);
    multiply_values<WIDTH>(sums, weights, tile);
  }

  row_sum = sum_over_row(row_sum);
  if (pad.part == 0) write_total(a, t, r, row_max, row_sum);
  UNROLLED for (int i = 0; i < COLUMNS / 16; ++i) {
    to_pad<2>(pad, sums + 2 * i);
    for (int j = 4 * pad.part; j < 4 * pad.part + 4; ++j) {
      write_sum(a, t, r, t.first_column + 16 * i + j, pad.row[j], row_sum);
    }
  }
  if (done == 0) return;  // Otherwise, a barrier has followed the last write to `spoiled`.
  bool is_spoiled = false;
  UNROLLED for (int i = 0; i < SIMDGROUPS; ++i) is_spoiled |= spoiled[i * int(LANES) + lane];
  if (metal::simd_any(is_spoiled)) write_non_finite<COLUMNS>(a, t, r, pad.part, row_sum);
}

}  // namespace anyattn

// The kernel's body

threadgroup float tile[anyattn::Tiling<WIDTH>::TILE_FLOATS];
threadgroup float pads[int(anyattn::SIMDGROUPS) * int(anyattn::Tiling<WIDTH>::PAD_FLOATS)];
threadgroup bool spoiled[anyattn::THREADS];
anyattn::prefill<WIDTH>(arrays, tile, pads, spoiled, threadgroup_position_in_grid,
                        int(simdgroup_index_in_threadgroup), int(thread_index_in_simdgroup));
