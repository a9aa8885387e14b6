// The ops that carry a state, on 64-bit Arm.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "problems.h"

namespace anyattn::recurrent::neon {

#include "../vectors/neon.h"
#include "../layers/more_neon.h"
#include "recurrent_kernels.h"

}  // namespace anyattn::recurrent::neon

static const anyattn::Linked<anyattn::RecurrentBuild> linked("neon",
                                                             anyattn::recurrent::neon::build);
#endif
