// Fused attention for a few rows, which reads K and V where they lie, as floats or as codes.
//
// A threadgroup is one simdgroup. It has four rows, one in each element of a float4, and takes its
// split of the keys in tiles of 32, one key a lane.
//
// WIDTH, a multiple of 32, is how many columns of V a threadgroup sums.

namespace anyattn {

enum { ROWS = 4 };

inline float4 zeros() { return float4{0.0f, 0.0f, 0.0f, 0.0f}; }

// The products of this lane's key with the four queries.
template <typename A>
inline float4 key_products(const thread A& a, const thread Task& t, const thread Row* rows,
                           const threadgroup long* k_starts, int lane) {
  // Eight lanes share eight keys, by columns, so that together they read runs of memory.
  const int sharer = lane % 8;
  long starts[8];
  float4 products[8];
  UNROLLED for (int j = 0; j < 8; ++j) {
    starts[j] = k_starts[lane - sharer + j];
    products[j] = zeros();
  }
  for (int column = 4 * sharer; column < t.head_dim; column += 32) {
    float q[ROWS][4];
    UNROLLED for (int i = 0; i < ROWS; ++i) read_query(q[i], a, t, rows[i], column);
    UNROLLED for (int j = 0; j < 8; ++j) {
      float k[4];
      read_columns<4>(k, a.k, starts[j], column, t.head_dim);
      UNROLLED for (int d = 0; d < 4; ++d) {
        products[j] += float4{q[0][d], q[1][d], q[2][d], q[3][d]} * k[d];
      }
    }
  }
  // Three times, a lane hands half of its keys to a partner, and takes its share of the others.
  UNROLLED for (int turn = 0; turn < 3; ++turn) {
    const int kept = 4 >> turn;
    const bool keeps_upper = (lane & kept) != 0;
    UNROLLED for (int j = 0; j < 4; ++j) {
      if (j < kept) {
        const float4 own = keeps_upper ? products[j + kept] : products[j];
        const float4 handed = keeps_upper ? products[j] : products[j + kept];
        products[j] = own + metal::simd_shuffle_xor(handed, ushort(kept));
      }
    }
  }
  return products[0];
}

template <int WIDTH, typename A>
inline void decode(const thread A& a, threadgroup long* k_starts, threadgroup long* v_starts,
                   threadgroup float4* weights, uint3 place, int lane) {
  constexpr int COLUMNS_EACH = WIDTH / int(LANES);
  if (has_span(a.plan, place)) {
    merge_span<WIDTH, 1>(a.plan, a.earlier, a.out, a.lse, place, 0, lane);
    return;
  }
  const Task t = task_of(a, place, ROWS, LANES, WIDTH);
  const int first_column = t.first_column + COLUMNS_EACH * lane;

  Row rows[ROWS];
  float4 row_max = zeros();
  float4 row_sum = zeros();  // Of this lane's keys.
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    rows[i] = row_of(a, t, i);
    row_max[i] = rows[i].sink;
    row_sum[i] = lane == 0 ? weight_of(rows[i].sink, rows[i].sink) : 0.0f;
  }
  float4 sums[COLUMNS_EACH];
  UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d] = zeros();

  for (int first_key = t.first_key; first_key < t.stop_key; first_key += LANES) {
    const Slot slot = slot_of(a, t, first_key + lane);
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The last tile is done with.
    k_starts[lane] = slot_start(a.k, t, slot);
    v_starts[lane] = slot_start(a.v, t, slot);
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every slot is known.

    float4 scores = key_products(a, t, rows, k_starts, lane) * scale_of(a.k_scales, t, slot);
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      scores[i] = score_of(a, t, rows[i], first_key + lane, scores[i]);
    }
    const float4 top = metal::simd_max(scores);
    float4 factor = zeros(), weight = zeros();
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      const float new_max = metal::fmax(row_max[i], top[i]);
      factor[i] = weight_of(row_max[i], new_max);
      weight[i] = weight_of(scores[i], new_max);
      row_max[i] = new_max;
    }
    row_sum = row_sum * factor + weight;
    weights[lane] = weight * scale_of(a.v_scales, t, slot);
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every weight is known.

    UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d] *= factor;
    const int count = metal::min(int(LANES), t.stop_key - first_key);
    for (int j = 0; j < count; ++j) {
      float v[COLUMNS_EACH];
      read_columns<COLUMNS_EACH>(v, a.v, v_starts[j], first_column, t.value_dim);
      const float4 key_weight = weights[j];
      UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) sums[d] += key_weight * v[d];
    }
  }

  row_sum = metal::simd_sum(row_sum);
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    if (lane == 0) write_total(a, t, rows[i], row_max[i], row_sum[i]);
    UNROLLED for (int d = 0; d < COLUMNS_EACH; ++d) {
      write_sum(a, t, rows[i], first_column + d, sums[d][i], row_sum[i]);
    }
  }
}

}  // namespace anyattn

// The kernel's body

threadgroup long k_starts[anyattn::LANES];
threadgroup long v_starts[anyattn::LANES];
threadgroup float4 weights[anyattn::LANES];
anyattn::decode<WIDTH>(arrays, k_starts, v_starts, weights, threadgroup_position_in_grid,
                       int(thread_index_in_simdgroup));
