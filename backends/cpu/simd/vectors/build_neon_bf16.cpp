// The kernels that multiply bfloat16, on Arm's BF16 extension.
#if defined(__aarch64__) && defined(__linux__)
#include <arm_neon.h>

#include "attention_build.h"

#if defined(__clang__)
ANYATTN_BEGIN_TARGET("bf16")
#else
ANYATTN_BEGIN_TARGET("+bf16")
#endif
namespace anyattn::neon_bf16 {

#include "neon.h"
#include "../layers/more_neon.h"
#include "neon_bf16.h"
#include "../pair_kernels.h"

}  // namespace anyattn::neon_bf16
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::Build> linked("neon_bf16", anyattn::neon_bf16::build);
#endif
