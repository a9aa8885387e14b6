// The vjp's pass by keys, which gives dk and dv. A tile of the plan has a first key, in place of
// its first row.

namespace anyattn {

template <int WIDTH, typename T>
inline void vjp_keys(const thread VjpArrays<T>& a, const thread Tiles& tiles, device T* dk,
                     device T* dv, int all_keys, uint3 place, int simdgroup, int lane) {
  constexpr int OTHERS = Tiling<WIDTH>::KEYS, EACH = OTHERS / 4;
  Task t = bare_task(a, place, WIDTH);
  t.first_key = t.first_row;
  t.stop_key = metal::min(t.first_key + int(ROWS), key_count(a, t));
  t.first_row = 0;
  const int key = t.first_key + 8 * simdgroup + lane / 4;
  const Member<T> own = key_member(a, t, key);
  const int first_row = bounded(t.first_key - t.right - t.offset, 0, t.queries) * t.group;
  const int stop_row = bounded(t.stop_key + t.left - t.offset, 0, t.queries) * t.group;

  Matrix held[WIDTH / 4], k_sums[WIDTH / 8], v_sums[WIDTH / 8];
  clear<WIDTH / 4>(held);
  clear<WIDTH / 8>(k_sums);
  clear<WIDTH / 8>(v_sums);
  int done = 0;
  for (int first = first_row; first < stop_row; first += OTHERS) {
    if (is_sparse(t)) {
      const Row scout = row_of(a, t, first + lane % OTHERS);
      if (!metal::simd_any(may_see(a, t, scout, t.first_key, t.stop_key))) continue;
    }
    float products[EACH] = {}, weights[EACH] = {};  // At first, the weights' gradients.
    multiply_others<WIDTH>(products, weights, held, tiles, t, own,
                           row_member(a, t, row_of(a, t, first + tiles.other)), done++ == 0);
    UNROLLED for (int j = 0; j < EACH; ++j) {
      const Row r = row_of(a, t, first + EACH * tiles.pad.part + j);
      const PairGradient found =
          gradient_of(a, t, r, totals_of(a, t, r), key, products[j], weights[j]);
      products[j] = found.of_product;
      weights[j] = found.weight;
    }
    accumulate<WIDTH>(k_sums, tiles.pad, products, tiles.scoring);
    accumulate<WIDTH>(v_sums, tiles.pad, weights, tiles.weighing);
  }

  const long index = (long(t.batch) * t.kv_heads + t.kv_head) * all_keys + t.first_slot + key;
  write_gradient<WIDTH>(dk, index, t.head_dim, key < t.stop_key, k_sums, tiles.pad, t, 1.0f);
  write_gradient<WIDTH>(dv, index, t.value_dim, key < t.stop_key, v_sums, tiles.pad, t, 1.0f);
}

}  // namespace anyattn

// The kernel's body

const int simdgroup = int(simdgroup_index_in_threadgroup), lane = int(thread_index_in_simdgroup);
anyattn::vjp_keys<WIDTH>(arrays, anyattn::tiles_in<WIDTH>(tiles, pads, simdgroup, lane), dk, dv,
                         int(plan[anyattn::HEADER_KEYS]), threadgroup_position_in_grid, simdgroup,
                         lane);
