// y = x weight^T for a few rows of x. Reading the weight is all the cost, so it is read in place,
// once, whatever its dtype.

constexpr int kLinearRows = kRegisters / 8;

// Where the weight's rows lie end to end, memory is fetched in order and well ahead, which is a
// fifth faster than following each row.
struct Lookahead {
  uintptr_t first, line_step, row_step;

  Lookahead(const Linear& p, int64_t output) {
    const int64_t stride = p.weight.strides[2];
    const bool is_dense = stride == p.inputs * item_size(p.weight.dtype);
    first = reinterpret_cast<uintptr_t>(p.weight.at(0, 0, output)) + 4 * stride + is_dense * 4096;
    line_step = is_dense ? 256 : 64, row_step = is_dense ? 64 : stride;
  }
};

// Four outputs from `first` on, for R rows. Past the last output, the last is computed again.
template <Dtype dtype, int R>
void four_outputs(const Linear& p, const float* x, int64_t first, float* y) {
  constexpr int size = item_size(dtype), kLine = 64 / size;
  const int64_t inputs = p.inputs, pitch = p.padded_inputs();
  const char* weights[4];
  UNROLLED_FOR (int i = 0; i < 4; ++i)
    weights[i] = p.weight.at(0, 0, std::min(first + i, p.outputs - 1));
  Vec sums[R][4];
  UNROLLED_FOR (int r = 0; r < R; ++r)
    UNROLLED_FOR (int i = 0; i < 4; ++i) sums[r][i] = Vec{};
  const auto add = [&](int64_t d, int64_t count) {
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
      const Vec weight = load_items<dtype>(weights[i] + d * size, count);
      UNROLLED_FOR (int r = 0; r < R; ++r)
        sums[r][i] = fma(load(x + r * pitch + d), weight, sums[r][i]);
    }
  };
  int64_t d = 0;
  for (Lookahead ahead(p, first); d + kLine <= inputs; d += kLine, ahead.first += ahead.line_step) {
    UNROLLED_FOR (int i = 0; i < 4; ++i) fetch(ahead.first + i * ahead.row_step);
    UNROLLED_FOR (int i = 0; i < kLine; i += kLanes) add(d + i, kLanes);
  }
  for (; d < inputs; d += kLanes) add(d, inputs - d);
  UNROLLED_FOR (int r = 0; r < R; ++r)
    store_sums(y + r * Linear::kBlockOutputs, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

inline void widen_linear_rows(const Linear& p, float* x) {
  for (int64_t r = 0; r < p.rows; ++r)
    read_row(p.x, p.x_row(r), p.inputs, x + r * p.padded_inputs());
}

inline void linear_block(const Linear& p, const float* x, int64_t first) {
  const int64_t count = std::min(Linear::kBlockOutputs, p.outputs - first);
  float sums[Linear::kFewRows][Linear::kBlockOutputs], bias[Linear::kBlockOutputs] = {};
  if (count < Linear::kBlockOutputs) std::memset(sums, 0, sizeof sums);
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

inline void linear_outputs(const Linear& p, const float* x, int64_t first, int64_t stop) {
  for (; first < stop; first += Linear::kBlockOutputs) linear_block(p, x, first);
}
