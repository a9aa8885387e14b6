// The kernels on AVX-512.
#if defined(__x86_64__)
#include <immintrin.h>

#include "attention_build.h"

ANYATTN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx2,fma,f16c")
namespace anyattn::avx512 {

#include "avx512.h"
#include "../layers/more_avx512.h"
#include "integers_avx512.h"
#include "../kernels.h"

}  // namespace anyattn::avx512
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::Build> linked("avx512", anyattn::avx512::build);
#endif
