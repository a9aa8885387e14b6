#include "builds.h"

namespace anyattn {
namespace {

// A build for bfloat16, such as "neon_bf16", leaves most calls to its general one, "neon".
void add_if_linked(std::string_view name, std::vector<UsableBuild>& builds) {
  const std::string_view general = name.substr(0, name.find("_bf16"));
  const Build* attention = Linked<Build>::find(name);
  const LayerBuild* layers = Linked<LayerBuild>::find(general);
  const RecurrentBuild* recurrent = Linked<RecurrentBuild>::find(general);
  if (!attention || !layers || !recurrent) return;
  UsableBuild build{name, *attention, *layers, *recurrent};
  if (name != general) {
    build.attention.general = Linked<Build>::find(general);
    build.layers.pair_products = Linked<ProductBuild>::find(name);
    if (!build.attention.general || !build.layers.pair_products) return;
  }
  builds.push_back(build);
}

}  // namespace

const std::vector<UsableBuild>& usable_builds() {
  // The list is never destroyed, as a daemon thread may be in a call while the process ends.
  static const auto* const all = [] {
    auto* builds = new std::vector<UsableBuild>;
    for (const std::string_view name : processor_sets()) add_if_linked(name, *builds);
    return builds;
  }();
  return *all;
}

}  // namespace anyattn
