// The kernels that memory bounds: attention_reshape, the cache write with quantisation, and norms.
//
// It includes nothing, so NVRTC needs no headers. Each kernel takes one struct of 64-bit words,
// which copies.py or norms.py fills in. Strides are in elements.

using Word = long long;

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

template <int kRank>
struct Strided {
  void* data;
  Word strides[kRank];
};

// attention_reshape: five strided copies in one launch, cut into square tiles.

constexpr int kTile = 32;

struct Copy {
  Strided<3> from, to;  // [H, rows, columns]; `to` is packed along its columns
  Word rows, columns;
  Word end;  // the count of tiles in this copy and those before it
};

struct Reshape {
  Copy copies[5];
};

template <typename Bits>
__device__ void copy_tile(const Copy& copy, Word tile) {
  __shared__ Bits staged[kTile][kTile + 1];  // The spare column keeps lanes in different banks.
  const Word across = (copy.columns + kTile - 1) / kTile, down = (copy.rows + kTile - 1) / kTile;
  const Word head = tile / (across * down);
  const Word top = tile / across % down * kTile, left = tile % across * kTile;
  const Word *from_strides = copy.from.strides, *to_strides = copy.to.strides;
  const Bits* from = static_cast<const Bits*>(copy.from.data) + head * from_strides[0];
  Bits* to = static_cast<Bits*>(copy.to.data) + head * to_strides[0];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  // Lanes lie along whichever axis is the closer packed, so both reads and writes coalesce.
  const bool transposes = from_strides[1] < from_strides[2];
  for (int line = warp; line < kTile; line += kWarps) {
    const int row = transposes ? lane : line, column = transposes ? line : lane;
    if (top + row < copy.rows && left + column < copy.columns) {
      staged[row][column] = from[(top + row) * from_strides[1] + (left + column) * from_strides[2]];
    }
  }
  __syncthreads();
  for (int row = warp; row < kTile; row += kWarps) {
    if (top + row < copy.rows && left + lane < copy.columns) {
      to[(top + row) * to_strides[1] + left + lane] = staged[row][lane];
    }
  }
  __syncthreads();
}

template <typename Bits>
__device__ void reshape(const Reshape& job) {
  for (Word tile = blockIdx.x; tile < job.copies[4].end; tile += gridDim.x) {
    Copy copy = job.copies[0];
    Word first = 0;
#pragma unroll
    for (int i = 1; i < 5; ++i) {  // A run-time index would move the whole job to local memory.
      if (tile >= job.copies[i - 1].end) copy = job.copies[i], first = job.copies[i - 1].end;
    }
    copy_tile<Bits>(copy, tile - first);
  }
}

extern "C" __global__ void reshape_2(const Reshape job) { reshape<unsigned short>(job); }
extern "C" __global__ void reshape_4(const Reshape job) { reshape<unsigned int>(job); }
extern "C" __global__ void reshape_8(const Reshape job) { reshape<unsigned long long>(job); }

// The cache write: one warp a vector.

enum Dtype : Word { kFloat16, kBfloat16, kFloat32, kFloat64 };
enum Codec : Word { kPlain, kFp8, kInt8 };

constexpr float kFloatMax = 3.402823466e38f;
constexpr unsigned kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000;

struct Side {
  Strided<4> tokens;  // [B, H, T, dim]
  Dtype dtype;
  Word dim;
  Strided<3> plane;   // [H, slots, dim]
  Strided<3> scales;  // [H, slots, 1], with a codec
};

struct Write {
  const int* slots;  // [B, T]; -1 for padding
  Word batch, heads, tokens;
  Dtype dtype;  // of the cache
  Codec codec;
  Side key, value;
};

#ifdef __CUDACC__  // The host build brings its own.
__device__ unsigned short float16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ float float16_value(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#endif

// `bits` without its lowest `dropped`, rounded to nearest even.
__device__ unsigned round_off(unsigned bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

__device__ unsigned short bfloat16_bits(float x) {
  return x == x ? round_off(__float_as_uint(x), 16) : kNanBits >> 16;
}

__device__ float bfloat16_value(unsigned short bits) {
  return __uint_as_float(static_cast<unsigned>(bits) << 16);
}

// Of a finite x. By hand, since sm_80 has no such instruction.
__device__ unsigned char fp8_code(float x) {
  const float size = fminf(fabsf(x), 448);
  const unsigned code = size < 1.f / 64 ? __float2int_rn(size * 512)
                                        : round_off(__float_as_uint(size), 20) - ((127 - 7) << 3);
  return code | (__float_as_uint(x) >> 24 & 0x80);
}

__device__ unsigned char int8_code(float x) { return __float2int_rn(fminf(fmaxf(x, -127), 127)); }

__device__ float load_float(const void* data, Word index, Dtype dtype) {
  if (dtype == kFloat64) return static_cast<const double*>(data)[index];
  if (dtype == kFloat32) return static_cast<const float*>(data)[index];
  const unsigned short bits = static_cast<const unsigned short*>(data)[index];
  return dtype == kFloat16 ? float16_value(bits) : bfloat16_value(bits);
}

__device__ void store_cast(const Side& side, Word from, Word to, Dtype dtype) {
  const float x = load_float(side.tokens.data, from, side.dtype);
  void* plane = side.plane.data;
  if (dtype == kFloat64) {
    const double* wide = static_cast<const double*>(side.tokens.data);
    static_cast<double*>(plane)[to] = side.dtype == kFloat64 ? wide[from] : x;
  } else if (dtype == kFloat32) {
    static_cast<float*>(plane)[to] = x;
  } else {
    static_cast<unsigned short*>(plane)[to] = dtype == kFloat16 ? float16_bits(x) : bfloat16_bits(x);
  }
}

// An element cast to the cache's dtype and then to float32, where a finite float64 stays finite.
__device__ float load_rounded(const Side& side, Word index, Dtype dtype) {
  const float x = load_float(side.tokens.data, index, side.dtype);
  if (dtype == kFloat16) return float16_value(float16_bits(x));
  if (dtype == kBfloat16) return bfloat16_value(bfloat16_bits(x));
  if (dtype == kFloat64 && side.dtype == kFloat64 && fabsf(x) > kFloatMax) {
    const double wide = static_cast<const double*>(side.tokens.data)[index];
    if (wide - wide == 0) return x > 0 ? kFloatMax : -kFloatMax;
  }
  return x;
}

__device__ void write_vector(const Write& job, const Side& side, Word vector) {
  const Word token = vector % job.tokens, head = vector / job.tokens % job.heads;
  const Word row = vector / job.tokens / job.heads, slot = job.slots[row * job.tokens + token];
  if (slot < 0) return;
  const Word *in = side.tokens.strides, *out = side.plane.strides;
  const Word from = row * in[0] + head * in[1] + token * in[2], to = head * out[0] + slot * out[1];
  const int lane = threadIdx.x % kWarp;

  if (job.codec == kPlain) {
    for (Word i = lane; i < side.dim; i += kWarp) {
      store_cast(side, from + i * in[3], to + i * out[2], job.dtype);
    }
    return;
  }

  // As integers, sizes keep their order, and NaN lies above infinity.
  unsigned amax = 0;
  for (Word i = lane; i < side.dim; i += kWarp) {
    const unsigned size = __float_as_uint(load_rounded(side, from + i * in[3], job.dtype)) << 1 >> 1;
    amax = size > amax ? size : amax;
  }
  amax = __reduce_max_sync(~0u, amax);
  const float largest = job.codec == kFp8 ? 448 : 127;
  const float scale =
      amax < kInfinityBits ? __uint_as_float(amax) / largest : __uint_as_float(kNanBits);
  for (Word i = lane; i < side.dim; i += kWarp) {
    const float x = scale > 0 ? load_rounded(side, from + i * in[3], job.dtype) / scale : 0;
    static_cast<unsigned char*>(side.plane.data)[to + i * out[2]] =
        job.codec == kFp8 ? fp8_code(x) : int8_code(x);
  }
  if (lane == 0) {
    const Word* strides = side.scales.strides;
    static_cast<float*>(side.scales.data)[head * strides[0] + slot * strides[1]] = scale;
  }
}

extern "C" __global__ void write_cache(const Write job) {
  const Word vectors = job.batch * job.heads * job.tokens;
  const Word first = static_cast<Word>(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  for (Word i = first; i < 2 * vectors; i += static_cast<Word>(gridDim.x) * kWarps) {
    if (i < vectors) {
      write_vector(job, job.key, i);
    } else {
      write_vector(job, job.value, i - vectors);
    }
  }
}

// layer_norm and rms_norm: a team of one warp, or of the whole block, takes each row.

struct Norm {
  const void *x, *weight, *bias;  // [rows, width], [width] and [width]; the last two may be null
  void* out;
  Word rows, width;
  Word team;         // in threads
  Word is_centered;  // Whether the mean is taken out.
  Word is_aligned;   // Whether every row can be read 16 bytes at a time.
  double eps;
};

struct Float16 {
  unsigned short bits;
};
struct Bfloat16 {
  unsigned short bits;
};

__device__ float widened(Float16 x) { return float16_value(x.bits); }
__device__ float widened(Bfloat16 x) { return bfloat16_value(x.bits); }
__device__ float widened(float x) { return x; }
__device__ double widened(double x) { return x; }
__device__ void narrow(float x, Float16& to) { to.bits = float16_bits(x); }
__device__ void narrow(float x, Bfloat16& to) { to.bits = bfloat16_bits(x); }
__device__ void narrow(float x, float& to) { to = x; }
__device__ void narrow(double x, double& to) { to = x; }

template <typename Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  Element entries[kCount];
};

template <typename Real>
__device__ Real team_sum(Real x, int team) {
  for (int gap = kWarp / 2; gap; gap /= 2) x += __shfl_xor_sync(~0u, x, gap);
  if (team == kWarp) return x;
  __shared__ Real sums[kWarps];
  __syncthreads();
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = 0;
  for (int warp = 0; warp < kWarps; ++warp) x += sums[warp];
  return x;
}

template <typename Element, int kCount>
__device__ void normalize_row(const Norm& job, Word row) {
  using Real = decltype(widened(Element()));
  using Entries = Pack<Element, kCount>;
  constexpr bool kIsDouble = sizeof(Real) == sizeof(double);
  constexpr Real kRescale = kIsDouble ? 0x1p600 : 0x1p80, kLeast = kIsDouble ? 0x1p-900 : 0x1p-100;
  const Element* first = static_cast<const Element*>(job.x) + row * job.width;
  const Entries* x = reinterpret_cast<const Entries*>(first);
  const int team = job.team, member = threadIdx.x % team;
  const Word packs = job.width / kCount;

  // Distances from the first entry are exactly 0 in a constant row, whatever its size.
  const Real origin = job.is_centered ? widened(*first) : 0;
  Real down = 1, up = 1, mean = 0, square;
  const auto distance = [&](Element entry) { return (widened(entry) * down - origin * down) * up; };
  const auto average = [&](auto term) {
    Real sum = 0;
    for (Word i = member; i < packs; i += team) {
      const Entries pack = x[i];
      for (int j = 0; j < kCount; ++j) sum += term(pack.entries[j]);
    }
    return team_sum(sum, team) / job.width;
  };
  // A row whose squares overflow or vanish is measured again, scaled by a power of two.
  for (bool is_rescaled = false;; is_rescaled = true) {
    if (job.is_centered) mean = average(distance);
    square = average([&](Element entry) {
      const Real centered = distance(entry) - mean;
      return centered * centered;
    });
    square += static_cast<Real>(job.eps * (down * up) * (down * up));
    if (is_rescaled || (square >= kLeast && square - square == 0)) break;
    if (square < kLeast) {
      up = kRescale;
    } else {
      down = 1 / kRescale;
    }
  }

  const Real gain = 1 / sqrt(square);
  const Entries* weights = static_cast<const Entries*>(job.weight);
  const Entries* biases = static_cast<const Entries*>(job.bias);
  for (Word i = member; i < packs; i += team) {
    Entries pack = x[i];
    const Entries weight = weights ? weights[i] : pack, bias = biases ? biases[i] : pack;
    for (int j = 0; j < kCount; ++j) {
      Real y = (distance(pack.entries[j]) - mean) * gain;
      if (weights) y *= widened(weight.entries[j]);
      if (biases) y += widened(bias.entries[j]);
      narrow(y, pack.entries[j]);
    }
    static_cast<Entries*>(job.out)[row * packs + i] = pack;
  }
}

template <typename Element>
__device__ void normalize(const Norm& job) {
  const int team = job.team;
  const Word teams = kThreads / team;
  for (Word row = blockIdx.x * teams + threadIdx.x / team; row < job.rows; row += gridDim.x * teams) {
    if (job.is_aligned) {
      normalize_row<Element, 16 / sizeof(Element)>(job, row);
    } else {
      normalize_row<Element, 1>(job, row);
    }
  }
}

extern "C" __global__ void norm_float16(const Norm job) { normalize<Float16>(job); }
extern "C" __global__ void norm_bfloat16(const Norm job) { normalize<Bfloat16>(job); }
extern "C" __global__ void norm_float32(const Norm job) { normalize<float>(job); }
extern "C" __global__ void norm_float64(const Norm job) { normalize<double>(job); }
