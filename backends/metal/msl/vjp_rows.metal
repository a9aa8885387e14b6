// The vjp's pass by rows. It gives dq and, for the pass by keys, each row's true totals, which are
// followed by its part of the sink's gradient. It is given totals whose base is the row's lse.

namespace anyattn {

// `COARSE_LSE` in calls.py.
inline bool is_coarse(float lse) { return is_finite(lse) && metal::fabs(lse) >= 256.0f; }

// Takes a tile's scores into a row's totals. The row's four lanes end with the same.
template <int WIDTH, typename A>
inline void normalise(thread Totals& totals, const thread A& a, const thread Task& t,
                      const thread Row& r, int first_key, thread float* products) {
  constexpr int EACH = int(Tiling<WIDTH>::KEYS) / 4;
  float top = totals.base, sum = 0.0f;
  UNROLLED for (int j = 0; j < EACH; ++j) {
    products[j] = score_of(a, t, r, first_key + j, products[j]);
    top = metal::fmax(top, products[j]);
  }
  top = metal::fmax(top, metal::simd_shuffle_xor(top, ushort(1)));
  top = metal::fmax(top, metal::simd_shuffle_xor(top, ushort(2)));
  UNROLLED for (int j = 0; j < EACH; ++j) sum += weight_of(products[j], top);
  totals.sum = totals.sum * weight_of(totals.base, top) + sum_over_row(sum);
  totals.base = top;
}

template <int WIDTH, typename T>
inline void vjp_rows(const thread VjpArrays<T>& a, const thread Tiles& tiles, device T* dq,
                     device float* true_totals, uint3 place, int simdgroup, int lane) {
  constexpr int KEYS = Tiling<WIDTH>::KEYS, EACH = KEYS / 4;
  const Task t = task_of(a, place, ROWS, KEYS, WIDTH);
  const Row r = row_of(a, t, 8 * simdgroup + lane / 4);
  // Each simdgroup asks all 32 rows, so all four agree without a barrier.
  const Row scout = row_of(a, t, lane);
  const Member<T> own = row_member(a, t, r);
  const float sink = sink_of(a, t, r);
  Totals totals = totals_of(a, t, r), fresh = {sink, weight_of(sink, sink), totals.delta};
  const bool needs_fresh = is_coarse(totals.base);

  Matrix held[WIDTH / 4], sums[WIDTH / 8];
  clear<WIDTH / 4>(held);
  clear<WIDTH / 8>(sums);
  int done = 0;
  // A coarse lse comes of huge scores, so the sweep that replaces it must round them as the other.
  for (int sweep = metal::simd_any(is_coarse(totals_of(a, t, scout).base)) ? 0 : 1; sweep < 2;
       ++sweep) {
    for (int first = t.first_key; first < t.stop_key; first += KEYS) {
      if (is_sparse(t) && !metal::simd_any(may_see(a, t, scout, first, first + KEYS))) continue;
      float products[EACH] = {}, d_weights[EACH] = {};
      multiply_others<WIDTH>(products, d_weights, held, tiles, t, own,
                             key_member(a, t, first + tiles.other), done++ == 0);
      const int key = first + EACH * tiles.pad.part;
      if (sweep == 0) {
        normalise<WIDTH>(fresh, a, t, r, key, products);
        continue;
      }
      UNROLLED for (int j = 0; j < EACH; ++j) {
        products[j] = gradient_of(a, t, r, totals, key + j, products[j], d_weights[j]).of_product;
      }
      accumulate<WIDTH>(sums, tiles.pad, products, tiles.scoring);
    }
    // The given sum is 1, or NaN for a row whose d_out isn't finite.
    if (sweep == 0 && needs_fresh) totals = Totals{fresh.base, fresh.sum * totals.sum, fresh.delta};
  }

  write_gradient<WIDTH>(dq, index_of(t, r), t.head_dim, r.exists, sums, tiles.pad, t, t.scale);
  if (r.exists && t.first_column == 0 && tiles.pad.part == 0) {
    device float* line = true_totals + 4 * index_of(t, r);
    const float d_sink = -weight_of(sink, totals.base) / totals.sum * totals.delta;
    line[0] = totals.base;
    line[1] = totals.sum;
    line[2] = totals.delta;
    line[3] = totals.base == -INFINITY ? 0.0f : d_sink;
  }
}

}  // namespace anyattn

// The kernel's body

const int simdgroup = int(simdgroup_index_in_threadgroup), lane = int(thread_index_in_simdgroup);
anyattn::vjp_rows<WIDTH>(arrays, anyattn::tiles_in<WIDTH>(tiles, pads, simdgroup, lane), dq,
                         true_totals, threadgroup_position_in_grid, simdgroup, lane);
