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

// `x` is padded with zeros to whole vectors. Gives its scale.
inline float quantize(Dtype codec, const float* x, int64_t count, char* codes) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  Vec top = {};
  for (int64_t i = 0; i < count; i += kLanes) top = max(top, abs(load(x + i)));
  const float largest = codec == Dtype::kInt8 ? 127 : 448;
  const float scale = are_finite(x, count) ? max_of_lanes(top) / largest : NAN;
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
