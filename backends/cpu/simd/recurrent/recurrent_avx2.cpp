// The ops that carry a state, on AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "problems.h"

ANYATTN_BEGIN_TARGET("avx2,fma,f16c")
namespace anyattn::recurrent::avx2 {

#include "../vectors/avx2.h"
#include "../layers/more_avx2.h"
#include "recurrent_kernels.h"

}  // namespace anyattn::recurrent::avx2
ANYATTN_END_TARGET

static const anyattn::Linked<anyattn::RecurrentBuild> linked("avx2",
                                                             anyattn::recurrent::avx2::build);
#endif
