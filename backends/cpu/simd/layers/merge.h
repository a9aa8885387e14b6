// Joins two parts of an attention call by their lses. A part with no keys changes no bit.
inline void merge_rows(const Merge& p, int64_t first, int64_t stop, float* scratch) {
  const int64_t dim = p.shape[3];
  float *const sums = scratch, *const part = scratch + round_up(dim, 16);
  RowIndex row(p.shape, first);
  for (int64_t index = first; index < stop; ++index, row.step()) {
    const float lses[] = {load<float>(row.in(p.lses[0])), load<float>(row.in(p.lses[1]))};
    const float top = std::max(lses[0], lses[1]);
    float total = 0;
    std::fill_n(sums, round_up(dim, kLanes), 0.f);
    for (int i = 0; i < 2; ++i) {
      if (lses[i] == -INFINITY) continue;  // Its output may hold anything.
      const float weight = std::exp(lses[i] - top);
      read_row(p.outs[i], row.in(p.outs[i]), dim, part);
      for (int64_t d = 0; d < dim; d += kLanes)
        store(sums + d, fma(load(part + d), splat(weight), load(sums + d)));
      total += weight;
    }
    const float lse = top + std::log(total), factor = total == 0 ? 0 : 1 / total;
    std::memcpy(row.in(p.lse), &lse, sizeof lse);
    with_dtype(p.out.dtype,
               [&](auto dtype) { write_scaled<dtype.value>(sums, factor, dim, row.in(p.out)); });
  }
}
