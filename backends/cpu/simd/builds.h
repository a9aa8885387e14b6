// The builds of the kernels, and which of them this processor can run.
#pragma once

#include "problem.h"
#include "scratch.h"
#include "sparsity.h"
#include "vectors/target.h"

namespace anyattn {

namespace avx512_bf16 {
extern const Build build;
}
namespace avx512 {
extern const Build build;
}
namespace avx2 {
extern const Build build;
}
namespace neon_bf16 {
extern const Build build;
}
namespace neon {
extern const Build build;
}

// The fastest first.
std::vector<const Build*> usable_builds();

}  // namespace anyattn
