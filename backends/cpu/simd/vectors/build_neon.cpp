// The kernels on 64-bit Arm.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "../builds.h"

namespace anyattn::neon {

constexpr char kName[] = "neon";
#include "neon.h"
#include "../kernels.h"

}  // namespace anyattn::neon
#endif
