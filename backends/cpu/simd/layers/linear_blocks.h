// y = x weight^T for many rows of x. Outputs lie along the lanes: a *panel* of the weight is
// transposed into L1, where it serves all of a task's rows.
class LinearBlocks {
 public:
  static constexpr int kVectors = 3, kSteps = kRegisters / 4;
  static constexpr int64_t kOutputs = kVectors * kLanes, kDepth = 128;

  LinearBlocks(const Linear& p, const LinearTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        rows_(round_up(task.rows, kSteps)),
        x_depth_(std::min(round_up(kXFloats / task.most_rows, kDepth), round_up(p.inputs, kLanes))),
        x_stride_(x_depth_ + 16),  // Or a register tile's rows could fall into one cache set.
        x_(scratch.take(rows_ * x_stride_)),
        sums_(scratch.take(rows_ * round_up(task.outputs, kOutputs))),
        panel_(scratch.take(kDepth * kOutputs)),
        staging_(scratch.take(kLanes * kDepth)) {}

  void run(StopCheck& stop_check) {
    std::fill_n(sums_, rows_ * round_up(task_.outputs, kOutputs), 0.f);
    std::fill(x_ + task_.rows * x_stride_, x_ + rows_ * x_stride_, 0.f);
    for (int64_t first = 0; first < p_.inputs && !stop_check.stopped(); first += x_depth_) {
      const int64_t stop = std::min(p_.inputs, first + x_depth_);
      for (int64_t r = 0; r < task_.rows; ++r) {
        const char* from = p_.x_row(task_.first_row + r) + first * p_.x.strides[3];
        read_row(p_.x, from, stop - first, x_ + r * x_stride_);
      }
      for (int64_t n = 0; n < task_.outputs && !stop_check.stopped(); n += kOutputs)
        for (int64_t d = first; d < stop; d += kDepth) {
          const int64_t depth = std::min(kDepth, stop - d);
          pack_panel(n, d, depth);
          const char* next =
              d + depth < stop ? weight_at(n, d + depth) : weight_at(n + kOutputs, first);
          add_panel(x_ + d - first, depth, sums_ + n * rows_, next);
        }
    }
    write();
  }

 private:
  static constexpr int64_t kXFloats = 1 << 16;  // With the sums, this much of x stays in L2.

  // Past the last output, the last stands in.
  const char* weight_at(int64_t n, int64_t d) const {
    return p_.weight.at(0, 0, std::min(task_.first_output + n, p_.outputs - 1), d);
  }

  void pack_panel(int64_t n, int64_t first, int64_t depth) {
    for (int lane = 0; lane < kOutputs; lane += kLanes) {
      for (int i = 0; i < kLanes; ++i)
        read_row(p_.weight, weight_at(n + lane + i, first), depth, staging_ + i * kDepth);
      for (int64_t d = 0; d < depth; d += kLanes)
        transpose(staging_ + d, kDepth, panel_ + d * kOutputs + lane, kOutputs);
    }
  }

  // Adds to sums of [row][kOutputs], and meanwhile fetches the panel that starts at `next`.
  __attribute__((noinline)) void add_panel(const float* x, int64_t depth, float* sums,
                                           const char* next) const {
    const int64_t each = ceil_div(kOutputs * kSteps, rows_);
    const int64_t bytes = kDepth * item_size(p_.weight.dtype);
    for (int64_t r = 0, fetched = 0; r < rows_; r += kSteps) {
      for (const int64_t stop = std::min(kOutputs, fetched + each); fetched < stop; ++fetched)
        for (int64_t i = 0; i < bytes; i += 64)
          fetch(reinterpret_cast<uintptr_t>(next) + fetched * p_.weight.strides[2] + i);
      Vec tile[kSteps][kVectors];
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < kVectors; ++n) tile[s][n] = Vec{};
      for (int64_t d = 0; d < depth; ++d)
        add_products(panel_ + d * kOutputs, x + r * x_stride_ + d, x_stride_, tile);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < kVectors; ++n) {
          float* sum = sums + (r + s) * kOutputs + n * kLanes;
          store(sum, load(sum) + tile[s][n]);
        }
    }
  }

  void write() {
    float* const bias = staging_;
    std::fill_n(bias, round_up(task_.outputs, kOutputs), 0.f);
    if (p_.bias) read_row(p_.bias, p_.bias.at(0, 0, 0, task_.first_output), task_.outputs, bias);
    with_operand_dtype(p_.y.dtype, [&](auto dtype) {
      for (int64_t r = 0; r < task_.rows; ++r)
        for (int64_t n = 0; n < task_.outputs; n += kOutputs) {
          float* sums = sums_ + n * rows_ + r * kOutputs;
          for (int i = 0; i < kOutputs; i += kLanes)
            store(sums + i, load(sums + i) + load(bias + n + i));
          write_scaled<dtype.value>(sums, 1, std::min(kOutputs, task_.outputs - n),
                                    p_.y.at(0, 0, task_.first_row + r, task_.first_output + n));
        }
    });
  }

  static_assert(LinearTask::kMaxOutputs <= kLanes * kDepth, "the bias fits the staging");
  static_assert(LinearTask::kMaxOutputs % kOutputs == 0);

  const Linear& p_;
  const LinearTask& task_;
  const int64_t rows_;  // padded
  const int64_t x_depth_, x_stride_;
  float* const x_;        // [row][x_stride_]
  float* const sums_;     // [panel][row][kOutputs]
  float* const panel_;    // [depth][kOutputs]
  float* const staging_;  // kLanes rows of the weight
};

template <class TaskKernel>
size_t linear_scratch_floats(const Linear& p, const LinearTask& task) {
  Scratch scratch{nullptr};
  TaskKernel(p, task, scratch);
  return scratch.used;
}

template <class TaskKernel>
void run_linear_task(const Linear& p, const LinearTask& task, float* memory,
                     StopCheck& stop_check) {
  Scratch scratch{memory};
  TaskKernel(p, task, scratch).run(stop_check);
}

template <class TaskKernel>
constexpr LinearKernel kLinearKernel = {TaskKernel::kOutputs, linear_scratch_floats<TaskKernel>,
                                        run_linear_task<TaskKernel>};
