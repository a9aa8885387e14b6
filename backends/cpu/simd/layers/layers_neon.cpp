// The layers on 64-bit Arm.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "problems.h"

namespace anyattn::layers::neon {

#include "../vectors/neon.h"
#include "more_neon.h"
#include "layer_kernels.h"

}  // namespace anyattn::layers::neon

static const anyattn::Linked<anyattn::LayerBuild> linked("neon", anyattn::layers::neon::build);
#endif
