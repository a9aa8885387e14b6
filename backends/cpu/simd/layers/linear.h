// y = x weight^T for a few rows of x. Reading the weight is all the cost, so it is read in place,
// once, whatever its dtype.

constexpr int kLinearRows = kRegisters / 8;

// Four outputs from `first` on, for R rows. Past the last output, the last is computed again.
template <Dtype dtype, int R>
void four_outputs(const Linear& p, const float* x, int64_t first, float* y) {
  constexpr int size = item_size(dtype);
  const char* weights[4];
  UNROLLED_FOR (int i = 0; i < 4; ++i)
    weights[i] = p.weight.at(0, 0, std::min(first + i, p.outputs - 1));
  const uintptr_t ahead = 4 * p.weight.strides[2];
  Vec sums[R][4] = {};
  const auto add = [&](int i, int64_t d, Vec weight) {
    UNROLLED_FOR (int r = 0; r < R; ++r)
      sums[r][i] = fma(load(x + r * p.padded_inputs() + d), weight, sums[r][i]);
  };
  int64_t d = 0;
  for (; d + kLanes <= p.inputs; d += kLanes)
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
      fetch(reinterpret_cast<uintptr_t>(weights[i] + d * size) + ahead);
      add(i, d, load_as_float<dtype>(weights[i] + d * size));
    }
  if (d < p.inputs)
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
      float rest[kLanes];
      widen_items<dtype>(weights[i] + d * size, size, p.inputs - d, rest);
      add(i, d, load(rest));
    }
  UNROLLED_FOR (int r = 0; r < R; ++r)
    store_sums(y + r * Linear::kTaskOutputs, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

inline void widen_linear_rows(const Linear& p, float* x) {
  for (int64_t r = 0; r < p.rows; ++r)
    read_row(p.x, p.x_row(r), p.inputs, x + r * p.padded_inputs());
}

inline void linear_outputs(const Linear& p, const float* x, int64_t first) {
  const int64_t count = std::min(Linear::kTaskOutputs, p.outputs - first);
  float sums[Linear::kFewRows][Linear::kTaskOutputs] = {}, bias[Linear::kTaskOutputs] = {};
  if (p.bias) read_row(p.bias, p.bias.at(0, 0, 0, first), count, bias);
  with_dtype(p.weight.dtype, [&](auto dtype) {
    for (int64_t n = 0; n < count; n += 4)
      for (int r = 0; r < p.rows; r += kLinearRows)
        with_constant<kLinearRows>(static_cast<int>(p.rows - r), [&](auto rows) {
          four_outputs<decltype(dtype)::value, rows.value>(p, x + r * p.padded_inputs(), first + n,
                                                           sums[r] + n);
        });
  });
  for (int r = 0; r < p.rows; ++r) {
    for (int64_t n = 0; n < count; n += kLanes)
      store(sums[r] + n, load(sums[r] + n) + load(bias + n));
    narrow(sums[r], count, p.y.dtype, p.y.at(0, 0, r, first));
  }
}
