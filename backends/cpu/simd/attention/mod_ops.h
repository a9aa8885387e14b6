// Each op of the mods, on a line of vectors. All values travel as `Ints`, whatever they hold.

// A register's vectors. The stride, in floats, is 0 for a value that doesn't change along the line.
struct ModLine {
  float* data;
  int64_t stride;

  template <class V = Ints>
  ANYATTN_INLINE V at(int64_t n) const {
    return load<V>(data + n * stride);
  }
};

ANYATTN_INLINE bool any_lane(Ints x) { return lanes_unequal((Vec)((x != 0) & 0x3f800000), Vec{}); }
ANYATTN_INLINE Ints all_lanes(int32_t x) { return Ints{} + x; }

// Tables are mostly read at one place for all lanes, or at places that follow each other.
ANYATTN_INLINE Ints gathered(const char* table, uint32_t count, Ints places) {
  const uint32_t first = places[0];
  const Ints steps = (Ints)((Bits)places - first);
  if (first < count && !any_lane(steps)) return all_lanes(load<int32_t>(table + size_t{4} * first));
  if (uint64_t{first} + kLanes <= count && !any_lane(steps ^ lane_numbers()))
    return load<Ints>(table + size_t{4} * first);
  const Bits bounded = (Bits)places < count ? (Bits)places : Bits{};
  int32_t entries[kLanes];
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
    entries[lane] = load<int32_t>(table + size_t{4} * bounded[lane]);
  return load<Ints>(entries);
}

ANYATTN_INLINE Ints truncated(Vec x) {
  return __builtin_convertvector(abs(x) < 0x1p31f ? x : Vec{}, Ints);
}

ANYATTN_INLINE Vec floored(Vec x) {
  const Vec whole = __builtin_convertvector(truncated(x), Vec);
  return abs(x) < 0x1p23f ? (whole > x ? whole - 1.f : whole) : x;
}

// A double holds the quotient of two int32 closely enough to cut it off exactly.
ANYATTN_INLINE Ints floor_divided(Ints a, Ints b) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  const Ints safe = (b == 0) | (b == -1) ? all_lanes(1) : b;
  const Ints whole = __builtin_convertvector(
      __builtin_convertvector(a, Doubles) / __builtin_convertvector(safe, Doubles), Ints);
  return b == -1 ? (Ints)(-(Bits)a) : whole + ((whole * safe != a) & ((a ^ safe) < 0));
}

// Near 0, where one less erfc would cancel, this is the Taylor series.
ANYATTN_INLINE Vec error_function(Vec x) {
  const Vec series = polynomial(x * x, {-8.548327023e-4f, 5.223977625e-3f, -2.686617065e-2f,
                                        1.128379167e-1f, -3.761263890e-1f, 1.128379167f});
  return abs(x) < 0.5f ? x * series : 1.f - functions::erfc(x, x);
}

// Runs a step for the vectors from `first` up to `stop`, and says whether it has met a fault.
inline bool run_mod_step(const ModProgram& mods, const ModStep& step, ModLine to, ModLine a,
                         ModLine b, ModLine c, int first, int stop) {
  Ints faults = {};
  const auto each = [&](auto f) __attribute__((always_inline)) {
    _Pragma("GCC unroll 2") for (int64_t n = first; n < stop; ++n)
        store(to.data + n * kLanes, (Vec)f(a.at(n), b.at(n), c.at(n)));
  };
#define ANYATTN_MOD_OP(name, Type, result)                                                      \
  case ModOp::name:                                                                             \
    each([&](Ints first, Ints second, [[maybe_unused]] Ints z) __attribute__((always_inline)) { \
      [[maybe_unused]] const Type x = (Type)first, y = (Type)second;                            \
      return result;                                                                            \
    });                                                                                         \
    break;
  const auto from_start = [](Ints index, Ints size) __attribute__((always_inline)) {
    return (Bits)index + (Bits)(size & (index < 0));
  };
  const auto guarded = [&](Ints is_fault, Ints safe, Ints x) __attribute__((always_inline)) {
    faults |= is_fault;
    return (is_fault & safe) | (~is_fault & x);
  };
  switch (step.op) {
    ANYATTN_MOD_OP(kImmediate, Ints, all_lanes(step.from[0].bits))
    ANYATTN_MOD_OP(kNumber, Ints, all_lanes(mods.numbers[step.from[0].bits]))
    ANYATTN_MOD_OP(kAddFloats, Vec, x + y)
    ANYATTN_MOD_OP(kSubFloats, Vec, x - y)
    ANYATTN_MOD_OP(kMulFloats, Vec, x * y)
    ANYATTN_MOD_OP(kDivFloats, Vec, x / y)
    ANYATTN_MOD_OP(kAbsFloat, Vec, abs(x))
    ANYATTN_MOD_OP(kLtFloats, Vec, x < y)
    ANYATTN_MOD_OP(kLeFloats, Vec, x <= y)
    ANYATTN_MOD_OP(kEqFloats, Vec, x == y)
    ANYATTN_MOD_OP(kFloor, Vec, floored(x))
    ANYATTN_MOD_OP(kExp, Vec, functions::exp(x, x))
    ANYATTN_MOD_OP(kLog, Vec, functions::log(x, x))
    ANYATTN_MOD_OP(kSqrt, Vec, square_root(x))
    ANYATTN_MOD_OP(kTanh, Vec, tanh(x))
    ANYATTN_MOD_OP(kErf, Vec, error_function(x))
    ANYATTN_MOD_OP(kToInt, Vec, truncated(x))
    ANYATTN_MOD_OP(kLoadFloat, Ints, gathered(mods.floats, mods.float_count, x))
    ANYATTN_MOD_OP(kAdd, Bits, x + y)
    ANYATTN_MOD_OP(kSub, Bits, x - y)
    ANYATTN_MOD_OP(kMul, Bits, x * y)
    ANYATTN_MOD_OP(kDiv, Ints, floor_divided(x, y))
    ANYATTN_MOD_OP(kAbs, Bits, (Ints)x < 0 ? -x : x)
    ANYATTN_MOD_OP(kLt, Ints, x < y)
    ANYATTN_MOD_OP(kLe, Ints, x <= y)
    ANYATTN_MOD_OP(kEq, Ints, x == y)
    ANYATTN_MOD_OP(kMin, Ints, x < y ? x : y)
    ANYATTN_MOD_OP(kMax, Ints, x > y ? x : y)
    ANYATTN_MOD_OP(kShl, Bits, x << (y & 31))
    ANYATTN_MOD_OP(kShr, Ints, x >> (y & 31))
    ANYATTN_MOD_OP(kToFloat, Ints, __builtin_convertvector(x, Vec))
    ANYATTN_MOD_OP(kLoad, Ints, gathered(mods.integers, mods.integer_count, x))
    ANYATTN_MOD_OP(kAnd, Ints, x & y)
    ANYATTN_MOD_OP(kOr, Ints, x | y)
    ANYATTN_MOD_OP(kXor, Ints, x ^ y)
    ANYATTN_MOD_OP(kWhere, Ints, (x & y) | (~x & z))
    ANYATTN_MOD_OP(kGuard, Ints, guarded(x, y, z))
    ANYATTN_MOD_OP(kOffset, Ints,
                   guarded(from_start(x, y) >= (Bits)y, Ints{}, (Ints)from_start(x, y)))
    ANYATTN_MOD_OP(kOutside, Ints, from_start(x, y) >= (Bits)y)
    case ModOp::kOutput:
      break;
  }
#undef ANYATTN_MOD_OP
  return any_lane(faults);
}
