// y = x weight^T for a few rows of x. Reading the weight is all the cost, so it is read in place,
// once, whatever its dtype.

constexpr int kLinearRows = kRegisters / 8;

// A core reads memory fastest as several streams that lie far apart. So a range of outputs is cut
// into this many parts, and the next output of each is computed at once.
constexpr int kStreams = 4;
constexpr int64_t kStreamOutputs = 16, kStreamBytesAhead = 256;

// One output of each stream, for R rows. `y` is [row][output][stream].
template <Dtype dtype, int R>
void stream_outputs(const Linear& p, const float* x, const int64_t (&outputs)[kStreams], float* y) {
  static_assert(kStreams == 4);
  constexpr int size = item_size(dtype), kLine = 64 / size;
  const int64_t inputs = p.inputs, pitch = p.padded_inputs();
  const char* weights[4];
  UNROLLED_FOR (int i = 0; i < 4; ++i) weights[i] = p.weight.at(0, 0, outputs[i]);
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
  for (; d + kLine <= inputs; d += kLine) {
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      fetch(reinterpret_cast<uintptr_t>(weights[i]) + d * size + kStreamBytesAhead);
    UNROLLED_FOR (int i = 0; i < kLine; i += kLanes) add(d + i, kLanes);
  }
  for (; d < inputs; d += kLanes) add(d, inputs - d);
  UNROLLED_FOR (int r = 0; r < R; ++r)
    store_sums(y + r * kStreamOutputs * kStreams, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

inline void widen_linear_rows(const Linear& p, float* x) {
  for (int64_t r = 0; r < p.rows; ++r)
    read_row(p.x, p.x_row(r), p.inputs, x + r * p.padded_inputs());
}

// Writes `count` outputs from `first` on, whose sums lie kStreams apart.
inline void write_stream(const Linear& p, int64_t first, int64_t count, const float* sums) {
  float bias[kStreamOutputs] = {}, y[kStreamOutputs];
  if (p.bias) read_row(p.bias, p.bias.at(0, 0, 0, first), count, bias);
  for (int64_t r = 0; r < p.rows; ++r, sums += kStreamOutputs * kStreams) {
    for (int64_t n = 0; n < count; ++n) y[n] = sums[n * kStreams] + bias[n];
    narrow(y, count, p.y.dtype, p.y.at(0, 0, r, first));
  }
}

inline void linear_outputs(const Linear& p, const float* x, int64_t first, int64_t stop) {
  const int64_t each = ceil_div(stop - first, kStreams);
  float sums[Linear::kFewRows][kStreamOutputs][kStreams];
  for (int64_t done = 0; done < each; done += kStreamOutputs) {
    const int64_t count = std::min(kStreamOutputs, each - done);
    with_dtype(p.weight.dtype, [&](auto dtype) {
      for (int64_t n = 0; n < count; ++n) {
        int64_t outputs[kStreams];  // A stream that has run out computes the last output again.
        for (int i = 0; i < kStreams; ++i)
          outputs[i] = std::min(first + i * each + done + n, stop - 1);
        for (int r = 0; r < p.rows; r += kLinearRows)
          with_constant<kLinearRows>(static_cast<int>(p.rows - r), [&](auto rows) {
            stream_outputs<decltype(dtype)::value, rows.value>(p, x + r * p.padded_inputs(),
                                                               outputs, sums[r][n]);
          });
      }
    });
    for (int64_t i = 0, start = first + done; i < kStreams && start < stop; ++i, start += each)
      write_stream(p, start, std::min(count, stop - start), &sums[0][0][0] + i);
  }
}
