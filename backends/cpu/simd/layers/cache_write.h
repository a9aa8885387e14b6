// Stores tokens in a cache's pool, as `CacheWriteCall` in calls.py says.

// The low byte of each lane is the code of x, rounded to even.
ANYATTN_INLINE Bits encoded(Dtype codec, Vec x) {
  // Adding a large power of two leaves the rounded number in a float's last bits.
  if (codec == Dtype::kInt8) return (Bits)(min(max(x, splat(-127)), splat(127)) + 0x1.8p23f);
  const Vec size = min(abs(x), splat(448));
  const Bits bits = (Bits)size, subnormal = (Bits)(size + 0x1p14f);
  const Bits normal = ((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20) - (120u << 3);
  return (size < 0x1p-6f ? subnormal : normal) | ((Bits)x >> 24 & 0x80u);
}

// `x` is over its largest entry, so that no square overflows, or else zeros. Gives its scale.
inline float quantize_in_four_bits(float* x, int64_t count, char* codes) {
  constexpr float kSteps[] = {0.275f, 0.305f, 0.335f, 0.365f};  // `INT4_STEPS` in codes.py
  const auto codes_at = [&](int64_t i, float step) {
    const Vec place = min(max(load(x + i) / step + 8, Vec{}), splat(15));
    return __builtin_convertvector(__builtin_convertvector(place, Ints), Vec);
  };
  Vec squares = {};
  for (int64_t i = 0; i < count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float rms = std::sqrt(std::max(sum_of_lanes(squares), 1.f) / count);
  const float of_padding = (round_up(count, kLanes) - count) / 4.f;  // A zero's value is 1/2.
  float best_step = 1, best_fit = 0, scale = 0;
  for (const float step : kSteps) {
    Vec products = {}, norms = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec values = codes_at(i, rms * step) - kInt4Middle;
      products = fma(load(x + i), values, products), norms = fma(values, values, norms);
    }
    const float product = sum_of_lanes(products),
                own = product / (sum_of_lanes(norms) - of_padding);
    if (product * own >= best_fit) best_step = rms * step, best_fit = product * own, scale = own;
  }
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, codes_at(i, best_step));
  for (int64_t i = 0; i < count; i += 2)
    codes[i / 2] = static_cast<char>(static_cast<int>(x[i] + (i + 1 < count ? 16 * x[i + 1] : 0)));
  return scale;
}

// `x` is padded with zeros to whole vectors, and may be overwritten. Gives its scale.
inline float quantize(Dtype codec, float* x, int64_t count, char* codes) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  Vec top = {};
  for (int64_t i = 0; i < count; i += kLanes) top = max(top, abs(load(x + i)));
  const float amax = are_finite(x, count) ? max_of_lanes(top) : NAN;
  if (codec == Dtype::kInt4) {
    for (int64_t i = 0; i < count; i += kLanes) store(x + i, amax > 0 ? load(x + i) / amax : Vec{});
    return quantize_in_four_bits(x, count, codes) * amax;
  }
  const float scale = amax / (codec == Dtype::kInt8 ? 127 : 448);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec scaled = scale > 0 ? load(x + i) / scale : Vec{};
    const Bytes bytes = __builtin_convertvector(encoded(codec, scaled), Bytes);
    if (i + kLanes <= count)
      std::memcpy(codes + i, &bytes, kLanes);
    else
      std::memcpy(codes + i, &bytes, count - i);
  }
  return scale;
}

// The vectors from `first` up to `stop`, counted through the batch, the heads and the tokens.
inline void write_tokens(const CacheWrite& p, int64_t first, int64_t stop, float* scratch) {
  for (const CacheWrite::Side& side : p.sides) {
    const View &from = side.tokens, &to = side.plane;
    const int size = item_size(from.dtype);
    float *const floats = scratch, *const rounded = scratch + round_up(side.dim, 16);
    RowIndex row(p.shape, first);
    for (int64_t index = first; index < stop; ++index, row.step()) {
      const int64_t slot = p.slots[row.a * p.shape[2] + row.c];
      if (slot < 0) continue;
      char* const target = to.at(0, row.b, slot);
      if (from.dtype == to.dtype && from.strides[3] == size) {
        std::memmove(target, row.in(from), side.dim * size);
        continue;
      }
      read_row(from, row.in(from), side.dim, floats);
      if (!side.scales) {
        narrow(floats, side.dim, to.dtype, target);
        continue;
      }
      if (p.dtype != from.dtype && p.dtype != Dtype::kFloat32) {
        narrow(floats, side.dim, p.dtype, bytes_of(rounded));
        widen(p.dtype, bytes_of(rounded), side.dim, floats);
      }
      const float scale = quantize(to.dtype, floats, side.dim, target);
      std::memcpy(side.scales.at(0, row.b, slot), &scale, sizeof scale);
    }
  }
}
