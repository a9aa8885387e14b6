// The kernels that multiply bfloat16, on AVX512-BF16.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../builds.h"

ANYATTN_BEGIN_TARGET("avx512bf16,avx512vbmi,avx512f,avx512bw,avx512dq,avx2,fma,f16c")
namespace anyattn::avx512_bf16 {

constexpr char kName[] = "avx512_bf16";
constexpr const Build* kGeneral = &avx512::build;
#include "avx512.h"
#include "avx512_bf16.h"
#include "../pair_kernels.h"

}  // namespace anyattn::avx512_bf16
ANYATTN_END_TARGET
#endif
