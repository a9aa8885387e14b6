// The kernels on AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "attention_build.h"

ANYATTN_BEGIN_TARGET("avx2,fma,f16c")
namespace anyattn::avx2 {

#include "avx2.h"
#include "../layers/more_avx2.h"
#include "integers_avx2.h"
#include "../kernels.h"

}  // namespace anyattn::avx2
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::Build> linked("avx2", anyattn::avx2::build);
#endif
