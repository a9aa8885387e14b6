// The layers that differ where a processor multiplies bfloat16. It needs what layer_kernels.h does,
// and `dot_pairs`, which ../pair_kernels.h describes.

constexpr int kTerms = 2;
ANYATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) { return dot_pairs(a, b, sums); }

// Each header builds on those before it.
#include "../vectors/vec_math.h"
#include "../vectors/convert.h"
#include "items.h"
#include "products.h"
#include "planes.h"
#include "convolution.h"
#include "linear_blocks.h"

const ProductBuild products = {kLinearKernel<LinearBlocks>, run_convolution<DenseBand>};
