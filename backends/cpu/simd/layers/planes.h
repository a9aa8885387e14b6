// Copies a band of a convolution's input into the planes that `ConvolutionPlan` describes.
class Planes {
 public:
  Planes(const ConvolutionPlan& plan, int64_t first_row, Scratch& scratch)
      : p(plan.problem),
        plan(plan),
        first_row(first_row),
        rows(std::min(plan.band_rows, p.out[0] - first_row)),
        pixels(scratch.take(plan.pixel_floats())) {
    std::fill_n(pixels, plan.pixel_floats(), 0.f);  // The padding stays so.
  }

  void fill(int64_t image, int64_t group) const {
    with_operand_dtype(p.x.dtype, [&](auto dtype) {
      for (int64_t input = 0; input < p.group_inputs; input += kTerms) {
        const char* const x = p.x.at(image, group * p.group_inputs + input, 0);
        const char* const partner = input + 1 < p.group_inputs ? x + p.x.strides[1] : nullptr;
        float* plane = pixels + input / kTerms * plan.channel_floats;
        for (const ConvolutionPlan::Phase& phase : plan.phases) {
          if (phase.columns > 0) fill_plane<dtype.value>(x, partner, phase, plane + phase.skipped);
          plane += plan.plane_floats;
        }
      }
    });
  }

  const Convolution& p;
  const ConvolutionPlan& plan;
  const int64_t first_row, rows;  // of y
  float* const pixels;            // [input channel or pair][phase][row][pitch]

 private:
  template <Dtype dtype>
  void fill_plane(const char* x, const char* partner, const ConvolutionPlan::Phase phase,
                  float* to) const {
    const int64_t down = p.stride[0], across = p.stride[1], height = p.shape[2], pitch = plan.pitch;
    const int64_t row_bytes = p.x.strides[2], channel_bytes = p.x.strides[1];
    int64_t row = first_row * down + phase.row;
    for (int64_t left = rows + plan.extra_rows; left; --left, row += down, to += pitch) {
      if (row < 0 || row >= height) continue;
      for (int64_t i = 0; i < phase.columns; i += kLanes) {
        const int64_t count = phase.columns - i;
        const int64_t byte = row * row_bytes + (phase.column + i * across) * item_size(dtype);
        for (int next = kTerms; next < 2 * kTerms; ++next)
          fetch(reinterpret_cast<uintptr_t>(x + byte) + next * channel_bytes);
        Vec items = load_every<dtype>(across, x + byte, count);
        if constexpr (kTerms == 2)
          items = paired(items, partner ? load_every<dtype>(across, partner + byte, count) : Vec{});
        store_items<Dtype::kFloat32>(bytes_of(to + i), items, count);
      }
    }
  }

  template <Dtype dtype>
  static ANYATTN_INLINE Vec load_every(int64_t stride, const char* from, int64_t count) {
    constexpr int size = item_size(dtype);
    if (stride == 1) return load_items<dtype>(from, count);
    if (stride == 2) {
      const int64_t span = 2 * count - 1;
      Vec even,
          odd = span > kLanes ? load_items<dtype>(from + kLanes * size, span - kLanes) : Vec{};
      unzip(load_items<dtype>(from, span), odd, even, odd);
      return even;
    }
    char items[kLanes * size];
    count = std::min<int64_t>(count, kLanes);
    return load_items<dtype>(gather(from, stride * size, size, count, items), count);
  }
};

template <Dtype dtype>
ANYATTN_INLINE Vec bias_of(const Convolution& p, int64_t channel) {
  return splat(p.bias ? load_items<dtype>(p.bias.at(0, 0, 0, channel), 1)[0] : 0);
}

template <class Band>
void run_convolution(const ConvolutionPlan& plan, const ConvolutionTask& task, float* memory,
                     StopCheck& stop_check) {
  Scratch scratch{memory};
  const Planes planes(plan, task.first_row, scratch);
  const Band band(planes, scratch);
  const Convolution& p = plan.problem;
  for (int64_t i = task.first_group; i < task.stop_group; ++i) {
    const int64_t image = i / p.groups, group = i % p.groups, first = group * p.group_outputs;
    planes.fill(image, group);
    for (int64_t n = task.first_output; n < task.stop_output; n += Band::kOutputs) {
      if (stop_check.stopped()) return;
      band.run(image, first + n, std::min<int64_t>(Band::kOutputs, task.stop_output - n));
    }
  }
}
