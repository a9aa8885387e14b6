// The builds of the kernels, and which of them this processor can run.
#pragma once

#include "problem.h"
#include "scratch.h"
#include "sparsity.h"
#include "vectors/target.h"

namespace anyattn {

namespace avx512 {
extern const Build build;
}
namespace avx2 {
extern const Build build;
}
namespace neon {
extern const Build build;
}

// The fastest first.
inline std::vector<const Build*> usable_builds() {
  std::vector<const Build*> builds;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    builds.push_back(&avx512::build);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    builds.push_back(&avx2::build);
#elif defined(__aarch64__)
  builds.push_back(&neon::build);
#endif
  return builds;
}

}  // namespace anyattn
