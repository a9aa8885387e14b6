// The ops that carry a state, on AVX-512.
#if defined(__x86_64__)
#include <immintrin.h>

#include "problems.h"

ANYATTN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace anyattn::recurrent::avx512 {

#include "../vectors/avx512.h"
#include "../layers/more_avx512.h"
#include "recurrent_kernels.h"

}  // namespace anyattn::recurrent::avx512
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::RecurrentBuild> linked("avx512",
                                                             anyattn::recurrent::avx512::build);
#endif
