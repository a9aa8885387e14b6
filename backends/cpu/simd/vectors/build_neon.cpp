// The kernels on 64-bit Arm.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "attention_build.h"

namespace anyattn::neon {

#include "neon.h"
#include "../layers/more_neon.h"
#include "integers_neon.h"
#include "../kernels.h"

}  // namespace anyattn::neon

static const anyattn::Linked<anyattn::Build> linked("neon", anyattn::neon::build);
#endif
