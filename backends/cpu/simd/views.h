// Arrays as the kernels see them.
#pragma once

// The standard headers come here, ahead of any target pragma, so that no inline function of the
// standard library is compiled with instructions that the machine may lack.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "threads/thread_pool.h"

namespace anyattn {

enum class Dtype { kFloat32, kFloat16, kBFloat16, kInt8, kInt4, kFloat8, kFloat64, kBool };
constexpr std::string_view kDtypeNames[] = {"float32", "float16", "bfloat16", "int8",
                                            "int4",    "fp8",     "float64"};
constexpr bool is_integer(Dtype dtype) { return dtype == Dtype::kInt8 || dtype == Dtype::kInt4; }
constexpr bool is_code(Dtype dtype) { return is_integer(dtype) || dtype == Dtype::kFloat8; }

// An item of int4 is a byte with two codes, the earlier in its low half.
constexpr int item_size(Dtype dtype) {
  constexpr int sizes[] = {4, 2, 2, 1, 1, 1, 8, 1};
  return sizes[static_cast<int>(dtype)];
}
constexpr int64_t items_of(Dtype dtype, int64_t dim) {
  return dtype == Dtype::kInt4 ? (dim + 1) / 2 : dim;
}
constexpr float kInt4Middle = 7.5f;  // what a code exceeds its value by

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Four axes with strides in bytes, 0 where an axis broadcasts. Nothing need be aligned.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t strides[4] = {};

  explicit operator bool() const { return data != nullptr; }
  bool is_like(const View& other) const {
    return data == other.data && std::equal(strides, strides + 4, other.strides);
  }
  char* at(int64_t a, int64_t b, int64_t c, int64_t d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
};

}  // namespace anyattn
