// y = x weight^T for many rows of x, with the bits that linear.h gives each row: inputs lie along
// the lanes, and each output is one sum of vectors, whose lanes are added last.
class LinearDots {
 public:
  static constexpr int kOutputs = 4, kRows = kRegisters == 32 ? 6 : 3;

  LinearDots(const Linear& p, const LinearTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        rows_(round_up(task.rows, kRows)),
        pitch_(p.padded_inputs() | 16),  // Or a register tile's rows could fall into one cache set.
        outputs_(round_up(task.outputs, kLanes)),
        x_(scratch.take(rows_ * pitch_)),
        weights_(scratch.take(kOutputs * pitch_)),
        sums_(scratch.take(rows_ * outputs_)),
        bias_(scratch.take(outputs_)) {}

  void run(StopCheck& stop_check) {
    for (int64_t r = 0; r < rows_; ++r)
      read_row(p_.x, p_.x_row(task_.first_row + std::min(r, task_.rows - 1)), p_.inputs,
               x_ + r * pitch_);
    for (int64_t n = 0; n < task_.outputs; n += kOutputs) {
      if (stop_check.stopped()) return;
      for (int i = 0; i < kOutputs; ++i)
        read_row(p_.weight, weight_at(n + i), p_.inputs, weights_ + i * pitch_);
      multiply_rows(n);
    }
    std::fill_n(bias_, outputs_, 0.f);
    if (p_.bias) read_row(p_.bias, p_.bias.at(0, 0, 0, task_.first_output), task_.outputs, bias_);
    for (int64_t r = 0; r < task_.rows; ++r) {
      float* const y = sums_ + r * outputs_;
      for (int64_t n = 0; n < task_.outputs; ++n) y[n] += bias_[n];
      narrow(y, task_.outputs, p_.y.dtype, p_.y.at(0, 0, task_.first_row + r, task_.first_output));
    }
  }

 private:
  // Past the last output, the last stands in.
  const char* weight_at(int64_t n) const {
    return p_.weight.at(0, 0, std::min(task_.first_output + n, p_.outputs - 1));
  }

  // With the weights of outputs n on. Meanwhile it fetches the next outputs' weights.
  __attribute__((noinline)) void multiply_rows(int64_t n) const {
    const int64_t pitch = pitch_, inputs = p_.inputs, bytes = inputs * item_size(p_.weight.dtype);
    const int64_t each = round_up(ceil_div(bytes * kRows, rows_), 64);
    for (int64_t r = 0, fetched = 0; r < rows_; r += kRows) {
      for (const int64_t stop = std::min(bytes, fetched + each); fetched < stop; fetched += 64)
        for (int i = 0; i < kOutputs; ++i)
          fetch(reinterpret_cast<uintptr_t>(weight_at(n + kOutputs + i)) + fetched);
      Vec sums[kRows][kOutputs];
      UNROLLED_FOR (int s = 0; s < kRows; ++s)
        UNROLLED_FOR (int i = 0; i < kOutputs; ++i) sums[s][i] = Vec{};
      const float *const x = x_ + r * pitch, *const weights = weights_;
      for (int64_t d = 0; d < inputs; d += kLanes) {
        Vec rows[kRows];
        UNROLLED_FOR (int s = 0; s < kRows; ++s) rows[s] = load(x + s * pitch + d);
        UNROLLED_FOR (int i = 0; i < kOutputs; ++i) {
          const Vec weight = load(weights + i * pitch + d);
          UNROLLED_FOR (int s = 0; s < kRows; ++s) sums[s][i] = fma(rows[s], weight, sums[s][i]);
        }
      }
      UNROLLED_FOR (int s = 0; s < kRows; ++s)
        store_sums(sums_ + (r + s) * outputs_ + n, sums[s][0], sums[s][1], sums[s][2], sums[s][3]);
    }
  }

  const Linear& p_;
  const LinearTask& task_;
  const int64_t rows_, pitch_, outputs_;  // padded
  float *const x_, *const weights_;       // [row or output][pitch_]
  float *const sums_, *const bias_;       // [row][outputs_], and one such row
};
