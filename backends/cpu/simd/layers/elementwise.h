// Applies a function of functions.h to whole arrays, in one pass.

using VectorFunction = Vec(Vec, Vec);

template <VectorFunction function, bool takes_array, Dtype from, Dtype to>
void map_items(const char* x, const char* other, float number, char* y, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t offset = i * item_size(from), left = count - i;
    fetch(reinterpret_cast<uintptr_t>(x) + offset + kBytesAhead);
    fetch(reinterpret_cast<uintptr_t>(y) + i * item_size(to) + kBytesAhead);
    if (takes_array && other) fetch(reinterpret_cast<uintptr_t>(other) + offset + kBytesAhead);
    const Vec second =
        takes_array && other ? load_items<from>(other + offset, left) : splat(number);
    const Vec result = function(load_items<from>(x + offset, left), second);
    store_items<to>(y + i * item_size(to), result, left);
  }
}

struct NamedFunction {
  std::string_view name;
  bool takes_array;
  Elementwise::Loop* loops[3];  // by dtype
};

template <VectorFunction function, bool takes_array = false, VectorFunction for_bfloat16 = function>
constexpr NamedFunction named(std::string_view name) {
  return {name,
          takes_array,
          {map_items<function, takes_array, Dtype::kFloat32, Dtype::kFloat32>,
           map_items<function, takes_array, Dtype::kFloat16, Dtype::kFloat16>,
           map_items<for_bfloat16, takes_array, Dtype::kBFloat16, Dtype::kBFloat16>}};
}

constexpr NamedFunction kFunctions[] = {
    named<functions::add, true>("add"),
    named<functions::sub, true>("sub"),
    named<functions::mul, true>("mul"),
    named<functions::div, true>("div"),
    named<functions::maximum, true>("maximum"),
    named<functions::reversed_sub, true>("reversed_sub"),
    named<functions::reversed_div, true>("reversed_div"),
    named<functions::sqrt>("sqrt"),
    named<functions::hyperbolic_tangent>("tanh"),
    named<functions::exp>("exp"),
    named<functions::expm1>("expm1"),
    named<functions::log>("log"),
    named<functions::log1p>("log1p"),
    named<functions::erfc>("erfc"),
    named<functions::relu>("relu"),
    named<functions::leaky_relu>("leaky_relu"),
    named<functions::elu>("elu"),
    named<functions::sigmoid>("sigmoid"),
    named<functions::silu>("silu"),
    named<functions::mish>("mish"),
    named<functions::softplus>("softplus"),
    named<functions::gelu, false, functions::coarse_gelu>("gelu"),
    named<functions::gelu_tanh>("gelu_tanh"),
};

inline Elementwise::Loop* find_loop(std::string_view name, const Elementwise& p) {
  Elementwise::Loop* loop = nullptr;
  if (name == "cast" && !p.other) {
    constexpr Dtype wide = Dtype::kFloat32;
    with_dtype(p.x.dtype == wide ? p.y.dtype : p.x.dtype, [&](auto dtype) {
      if (p.x.dtype == wide) loop = map_items<functions::copy, false, wide, dtype.value>;
      if (p.y.dtype == wide) loop = map_items<functions::copy, false, dtype.value, wide>;
    });
  }
  for (const NamedFunction& function : kFunctions)
    if (function.name == name && p.x.dtype == p.y.dtype && (function.takes_array || !p.other))
      loop = function.loops[static_cast<int>(p.x.dtype)];
  return loop;
}

// The elements from `first` up to `stop`, in y's order.
inline void run_elementwise(const Elementwise& p, int64_t first, int64_t stop) {
  constexpr int64_t kSpare = 512;
  float spare[2][kSpare];
  const int size = item_size(p.x.dtype);
  const bool other_varies = p.other && p.other.strides[3];
  const bool is_packed = p.x.strides[3] == size && (!other_varies || p.other.strides[3] == size);
  RowIndex row(p.shape, first / p.shape[3]);
  for (int64_t item = first % p.shape[3], count; first < stop; first += count) {
    count = std::min({p.shape[3] - item, stop - first, is_packed ? stop : kSpare});
    float number = p.number;
    if (p.other && !other_varies) widen(p.other.dtype, row.in(p.other), 1, &number);
    p.loop(packed(p.x, row.in(p.x, item), count, spare[0]),
           other_varies ? packed(p.other, row.in(p.other, item), count, spare[1]) : nullptr, number,
           p.y.data + first * item_size(p.y.dtype), count);
    if ((item += count) == p.shape[3]) item = 0, row.step();
  }
}
