// The layers that multiply bfloat16, on AVX512-BF16.
#if defined(__x86_64__)
#include <immintrin.h>

#include "problems.h"

ANYATTN_BEGIN_TARGET("avx512bf16,avx512vbmi,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace anyattn::layers::avx512_bf16 {

#include "../vectors/avx512.h"
#include "../vectors/avx512_bf16.h"
#include "more_avx512.h"
#include "pair_layer_kernels.h"

}  // namespace anyattn::layers::avx512_bf16
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::ProductBuild> linked("avx512_bf16",
                                                           anyattn::layers::avx512_bf16::products);
#endif
