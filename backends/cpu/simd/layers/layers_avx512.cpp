// The layers on AVX-512.
#if defined(__x86_64__)
#include <immintrin.h>

#include "problems.h"

ANYATTN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace anyattn::layers::avx512 {

#include "../vectors/avx512.h"
#include "more_avx512.h"
#include "layer_kernels.h"

}  // namespace anyattn::layers::avx512
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::LayerBuild> linked("avx512", anyattn::layers::avx512::build);
#endif
