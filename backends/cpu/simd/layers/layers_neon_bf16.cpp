// The layers that multiply bfloat16, on Arm's BF16 extension.
#if defined(__aarch64__) && defined(__linux__)
#include <arm_neon.h>

#include "problems.h"

#if defined(__clang__)
ANYATTN_BEGIN_TARGET("bf16")
#else
ANYATTN_BEGIN_TARGET("+bf16")
#endif
namespace anyattn::layers::neon_bf16 {

#include "../vectors/neon.h"
#include "../vectors/neon_bf16.h"
#include "more_neon.h"
#include "pair_layer_kernels.h"

}  // namespace anyattn::layers::neon_bf16
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::ProductBuild> linked("neon_bf16",
                                                           anyattn::layers::neon_bf16::products);
#endif
