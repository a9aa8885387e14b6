// Fused attention for a few rows, which reads K and V where they lie, as floats or as codes.
//
// A threadgroup has four rows, one in each element of a float4. Its four simdgroups take turns at
// tiles of eight keys, without waiting for each other, and join their sums at the end. Tiles are
// small so that even a short sequence gives the GPU many simdgroups. Lanes share a key or a value
// by columns, and each lane has the score of one key and one row.
//
// With key indices, its rows belong to one query, and a tile is eight entries of that query's list.
//
// WIDTH, a multiple of 32, is how many columns of V a threadgroup sums.

namespace anyattn {

enum { ROWS = 4, KEYS = int(LANES) / 4, SIMDGROUPS = 4 };

// A simdgroup's own part of the threadgroup's memory.
struct Board {
  threadgroup long* k_starts;  // [KEYS]
  threadgroup long* v_starts;  // [KEYS]
  threadgroup float* weights;  // [KEYS + 1, ROWS]; the last line rescales the earlier sums
};

inline float4 zeros() { return float4{0.0f, 0.0f, 0.0f, 0.0f}; }

// The weight of a key that a row doesn't see. Any other weight multiplies V, even if it is 0.
inline float hidden_weight() { return as_type<float>(0x80000000u); }

inline bool is_hidden(float weight) { return as_type<uint>(weight) == 0x80000000u; }

inline float4 line_of(const threadgroup float* x) { return float4{x[0], x[1], x[2], x[3]}; }

// Of the eight lanes that have the same row.
inline float sum_over_keys(float x) {
  UNROLLED for (int mask = ROWS; mask < int(LANES); mask *= 2) {
    x += metal::simd_shuffle_xor(x, ushort(mask));
  }
  return x;
}

inline float max_over_keys(float x) {
  UNROLLED for (int mask = ROWS; mask < int(LANES); mask *= 2) {
    x = metal::fmax(x, metal::simd_shuffle_xor(x, ushort(mask)));
  }
  return x;
}

// The scaled product of this lane's key and this lane's query.
template <int COLUMNS_EACH, typename A>
inline float key_product(const thread A& a, const thread Task& t, const thread long* q_starts,
                         const threadgroup long* k_starts, int lane) {
  float4 products[KEYS];
  UNROLLED for (int j = 0; j < KEYS; ++j) products[j] = zeros();
  for (int column = COLUMNS_EACH * lane; column < t.head_dim; column += COLUMNS_EACH * int(LANES)) {
    float q[ROWS][COLUMNS_EACH];
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      read_columns<COLUMNS_EACH>(q[i], a.q, q_starts[i], column, t.head_dim);
    }
    float4 queries[COLUMNS_EACH];
    UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) {
      queries[d] = float4{q[0][d], q[1][d], q[2][d], q[3][d]} * t.scale;
    }
    UNROLLED for (int j = 0; j < KEYS; ++j) {
      float k[COLUMNS_EACH];
      read_columns<COLUMNS_EACH>(k, a.k, k_starts[j], column, t.head_dim);
      UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) products[j] += queries[d] * k[d];
    }
  }
  // Three times, a lane hands half of its keys to a partner, and takes its share of the others.
  UNROLLED for (int turn = 0; turn < 3; ++turn) {
    const int kept = 4 >> turn;
    const bool keeps_upper = (lane & (kept * ROWS)) != 0;
    UNROLLED for (int j = 0; j < 4; ++j) {
      if (j < kept) {
        const float4 own = keeps_upper ? products[j + kept] : products[j];
        const float4 handed = keeps_upper ? products[j] : products[j + kept];
        products[j] = own + metal::simd_shuffle_xor(handed, ushort(kept * ROWS));
      }
    }
  }
  float4 product = products[0] + metal::simd_shuffle_xor(products[0], ushort(2));
  product += metal::simd_shuffle_xor(product, ushort(1));
  return product[lane % ROWS];
}

// What its center adds to the product of this lane's key and row. `run` is the latest one met.
template <typename A>
inline float center_shift(thread CenterRun& run, const thread A& a, const thread Task& t,
                          const thread Row& r, int first_entry, int own_key) {
  float shift = 0.0f;
  for (int j = 0; j < KEYS; ++j) {
    const int key = key_at(a, t, first_entry + j);
    if (key >= t.stop_key) continue;
    if (!has_key(run, key)) {
      run = run_of(a, t, key);
      run.shift = sum_over_keys(shift_term(a, t, r, run.center, own_key, KEYS));
    }
    if (j == own_key) shift = run.shift;
  }
  return shift;
}

// Joins what the simdgroups have found for one row, and writes it.
template <int WIDTH, typename A>
inline void finish_row(const thread A& a, const thread Task& t, const threadgroup float* found,
                       int index, int lane) {
  constexpr int PITCH = WIDTH + 2;
  const Row r = row_of(a, t, index);
  const threadgroup float* first = found + index * SIMDGROUPS * PITCH;
  const float sink = sink_of(a, t, r);
  float row_max = sink;
  UNROLLED for (int i = 0; i < SIMDGROUPS; ++i) {
    row_max = metal::fmax(row_max, first[i * PITCH + WIDTH]);
  }
  float row_sum = weight_of(sink, row_max), factors[SIMDGROUPS];
  UNROLLED for (int i = 0; i < SIMDGROUPS; ++i) {
    factors[i] = weight_of(first[i * PITCH + WIDTH], row_max);
    row_sum += factors[i] * first[i * PITCH + WIDTH + 1];
  }
  if (lane == 0) write_total(a, t, r, row_max, row_sum);
  for (int column = lane; column < WIDTH; column += LANES) {
    float sum = 0.0f;
    UNROLLED for (int i = 0; i < SIMDGROUPS; ++i) sum += factors[i] * first[i * PITCH + column];
    write_sum(a, t, r, t.first_column + column, sum, row_sum);
  }
}

// `found` is [ROWS, SIMDGROUPS, WIDTH + 2]: sums, then a maximum and a total.
template <int WIDTH, typename A>
inline void decode(const thread A& a, threadgroup long* starts, threadgroup float* weights,
                   threadgroup float* found, uint3 place, int simdgroup, int lane) {
  constexpr int COLUMNS_EACH = WIDTH / int(LANES);
  if (has_span(a.plan, place)) {
    merge_span<WIDTH, SIMDGROUPS>(a.plan, a.earlier, a.out, a.lse, place, simdgroup, lane);
    return;
  }
  const Task t = task_of(a, place, ROWS, KEYS, WIDTH);
  const int own_key = lane / ROWS, own_row = lane % ROWS;
  const Board board = {starts + 2 * simdgroup * KEYS, starts + (2 * simdgroup + 1) * KEYS,
                       weights + simdgroup * (KEYS + 1) * ROWS};
  const Row r = row_of(a, t, own_row);
  CenterRun run = no_run();
  long q_starts[ROWS];  // A row to spare reads the last query, and sees no key.
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    const int row = metal::min(t.first_row + i, t.queries * t.group - 1);
    q_starts[i] = query_start(a, t, t.kv_head * t.group + row % t.group, row / t.group);
  }

  float row_max = -INFINITY;
  float row_sum = 0.0f;  // Of this lane's keys.
  float4 sums[COLUMNS_EACH];
  UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d] = zeros();

  const int step = SIMDGROUPS * KEYS;
  for (int entry = t.first_entry + simdgroup * KEYS; entry < t.stop_entry; entry += step) {
    const int key = key_at(a, t, entry + own_key);
    if (is_sparse(t) && !metal::simd_any(may_see(a, t, r, key, key + 1))) continue;
    const Slot slot = slot_of(a, t, key);
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The last tile is done with.
    if (own_row == 0) {
      board.k_starts[own_key] = slot_start(a.k, t, slot);
      board.v_starts[own_key] = slot_start(a.v, t, slot);
    }
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every slot is known.

    float product = key_product<COLUMNS_EACH>(a, t, q_starts, board.k_starts, lane);
    product *= scale_of(a.k_scales, t, slot);
    if (t.given & GIVEN_CENTERS) product += center_shift(run, a, t, r, entry, own_key);
    const float score = score_of(a, t, r, key, product);
    const float top = metal::fmax(row_max, max_over_keys(score));
    const float factor = weight_of(row_max, top), weight = weight_of(score, top);
    row_max = top;
    row_sum = row_sum * factor + weight;
    const float v_weight = after_dropout(a, t, r, key, weight) * scale_of(a.v_scales, t, slot);
    board.weights[lane] = score == -INFINITY ? hidden_weight() : v_weight;
    if (own_key == 0) board.weights[KEYS * ROWS + own_row] = factor;
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every weight is known.

    const float4 factors = line_of(board.weights + KEYS * ROWS);
    UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d] *= factors;
    const int first_column = t.first_column + COLUMNS_EACH * lane;
    UNROLLED for (int j = 0; j < KEYS; ++j) {
      if (entry + j < t.stop_entry && first_column < t.value_dim) {
        float v[COLUMNS_EACH];
        read_columns<COLUMNS_EACH>(v, a.v, board.v_starts[j], first_column, t.value_dim);
        UNROLLED for (int i = 0; i < ROWS; ++i) {
          const float row_weight = board.weights[j * ROWS + i];
          if (is_hidden(row_weight)) continue;  // All the lanes agree on this.
          UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d][i] += row_weight * v[d];
        }
      }
    }
  }

  row_sum = sum_over_keys(row_sum);
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    threadgroup float* line = found + (i * SIMDGROUPS + simdgroup) * (WIDTH + 2);
    UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) line[COLUMNS_EACH * lane + d] = sums[d][i];
    if (lane == i) {
      line[WIDTH] = row_max;
      line[WIDTH + 1] = row_sum;
    }
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every simdgroup has its sums.
  finish_row<WIDTH>(a, t, found, simdgroup, lane);
}

}  // namespace anyattn

// The kernel's body

threadgroup long starts[anyattn::SIMDGROUPS * 2 * anyattn::KEYS];
threadgroup float weights[anyattn::SIMDGROUPS * (anyattn::KEYS + 1) * anyattn::ROWS];
threadgroup float found[anyattn::ROWS * anyattn::SIMDGROUPS * (WIDTH + 2)];
anyattn::decode<WIDTH>(arrays, starts, weights, found, threadgroup_position_in_grid,
                       int(simdgroup_index_in_threadgroup), int(thread_index_in_simdgroup));
