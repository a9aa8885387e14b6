// The builds of the kernels, and which of them this processor can run.
#pragma once

#include "layers/problems.h"
#include "problem.h"
#include "recurrent/problems.h"

namespace anyattn {

struct UsableBuild {
  std::string_view name;
  Build attention;
  LayerBuild layers;
  RecurrentBuild recurrent;
};

// The names of the instruction sets that this processor has, the default first.
std::vector<std::string_view> processor_sets();

// Those of them that were compiled, in the same order.
const std::vector<UsableBuild>& usable_builds();

}  // namespace anyattn
