// A user's mods as the kernels get them. extension/mods.py writes this code from a program, and
// backend_api/mods/program.py says what each op means.
#pragma once

#include "views.h"

namespace anyattn {

// In the order of `OPCODES`. A bool is all ones or all zeros.
enum class ModOp : int32_t {
  // Their first operand is no register.
  kImmediate,
  kNumber,
  kAddFloats,
  kSubFloats,
  kMulFloats,
  kDivFloats,
  kAbsFloat,
  kLtFloats,
  kLeFloats,
  kEqFloats,
  kFloor,
  kExp,
  kLog,
  kSqrt,
  kTanh,
  kErf,
  kToInt,
  kLoadFloat,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kAbs,
  kLt,
  kLe,
  kEq,
  kMin,
  kMax,
  kShl,
  kShr,
  kToFloat,
  kLoad,
  kAnd,
  kOr,
  kXor,
  kWhere,
  kGuard,
  kOffset,
  kOutside,
  kOutput,  // Names one of a stage's results. These end their stage.
};

// What a value varies with, which is also the bank of registers that holds it.
enum ModBank { kUniform, kByRow, kByKey, kByPair, kModBanks };

// The first registers of the last three banks hold b, h and i; j; and the score.
constexpr int kModInputs[kModBanks] = {0, 3, 1, 1};

struct ModRegister {
  int32_t bits;

  ModBank bank() const { return static_cast<ModBank>(bits & 3); }
  int index() const { return bits >> 2; }
};

struct ModStep {
  ModOp op;
  ModRegister to, from[3];
};

// The first three stages fill their banks. A careful stage allows for faults, which can happen only
// once a `guard` or an `offset` has met one. The slopes are the score's, and then a place and a
// factor for each float that was loaded.
enum ModStage { kMask = kByPair, kCarefulMask, kScore, kCarefulScore, kSlopes, kModStages };

struct ModProgram {
  struct Line {
    int32_t b, first_i, first_j;
  };

  bool is_given = false;
  std::vector<ModStep> steps;
  int32_t stage_starts[kModStages + 1], output_starts[kModStages];
  int32_t registers[kModBanks];
  int32_t shared[kModBanks];  // how many of a bank's first registers the pairs' stages read
  std::vector<int32_t> numbers;
  std::vector<Line> lines;                   // of each sequence
  const char *floats, *integers, *tangents;  // The last is like the first, or null.
  uint32_t float_count, integer_count;
  char* sums;  // doubles, for the gradient of the floats; or null

  explicit operator bool() const { return is_given; }
  int outputs(int stage) const { return stage_starts[stage + 1] - output_starts[stage]; }
  bool has_mask() const { return is_given && outputs(kMask); }
};

// One worker's part of the gradient of the mods' floats. Each task's is added to the whole in the
// tasks' order, so that the threads' timing changes no bit.
class ModSums {
 public:
  explicit ModSums(const ModProgram& mods)
      : whole_(mods.sums),
        sums_(whole_ ? mods.float_count : 0),
        is_used_(ceil_div(sums_.size(), kRun)) {}

  void add(uint32_t place, double x) {
    place = std::min<size_t>(place, sums_.size() - 1);
    sums_[place] += x, is_used_[place / kRun] = true;
  }

  void hand_over() {
    for (size_t run = 0; run < is_used_.size(); ++run) {
      if (!std::exchange(is_used_[run], false)) continue;
      for (size_t i = run * kRun; i < std::min((run + 1) * kRun, sums_.size()); ++i) {
        double sum;
        std::memcpy(&sum, whole_ + i * sizeof sum, sizeof sum);
        sum += std::exchange(sums_[i], 0);
        std::memcpy(whole_ + i * sizeof sum, &sum, sizeof sum);
      }
    }
  }

 private:
  static constexpr size_t kRun = 256;

  char* whole_;
  std::vector<double> sums_;
  std::vector<char> is_used_;
};

}  // namespace anyattn
