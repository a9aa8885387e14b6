// Fused attention for many rows, on the products of matrices.metal: with a tile of K, then of V.
//
// A matrix product would carry inf or NaN in V to the rows that don't see it, as 0 times it. So the
// tile holds 0 in its place, and a task that has met such an entry adds those in a second pass.

namespace anyattn {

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

  // Rescaling is dear, and weights up to e^4 do no harm, so the maximum is let lag by that much.
  const float lag = a.plan[HEADER_WITH_MAX] != 0 ? 0.0f : 4.0f;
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
        if (is_first || t.head_dim > WIDTH) {
          load_vectors<WIDTH>(queries, pad, a.q, query_start(a, t, r.head, r.query), t.scale, column,
                              r.exists ? t.head_dim : 0);
        }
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
    if (metal::simd_any(top > row_max + lag)) {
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
