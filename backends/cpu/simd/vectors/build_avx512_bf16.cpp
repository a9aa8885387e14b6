// The kernels that multiply bfloat16, on AVX512-BF16.
#if defined(__x86_64__)
#include <immintrin.h>

#include "attention_build.h"

ANYATTN_BEGIN_TARGET("avx512bf16,avx512vbmi,avx512f,avx512bw,avx512dq,avx2,fma,f16c")
namespace anyattn::avx512_bf16 {

#include "avx512.h"
#include "../layers/more_avx512.h"
#include "avx512_bf16.h"
#include "../pair_kernels.h"

}  // namespace anyattn::avx512_bf16
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::Build> linked("avx512_bf16", anyattn::avx512_bf16::build);
#endif
