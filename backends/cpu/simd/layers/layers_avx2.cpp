// The layers on AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "problems.h"

ANYATTN_BEGIN_TARGET("avx2,fma,f16c")
namespace anyattn::layers::avx2 {

#include "../vectors/avx2.h"
#include "more_avx2.h"
#include "layer_kernels.h"

}  // namespace anyattn::layers::avx2
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::LayerBuild> linked("avx2", anyattn::layers::avx2::build);
#endif
