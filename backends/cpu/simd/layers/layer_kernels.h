// The one source of every build of the layers. It needs the vector functions that ../kernels.h
// lists, and these:
//
//   min(a, b), square_root(x)
//   unzip(a, b, even, odd)         undoes `zip`
//   load_start<V>(from, bytes)     a Vec or Shorts with only its first bytes read, and then zeros
//   store_start(to, x, bytes)      likewise

constexpr int kTerms = 1;
ANYATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }

// Each header builds on those before it.
#include "../vectors/vec_math.h"
#include "../vectors/convert.h"
#include "items.h"
#include "functions.h"
#include "elementwise.h"
#include "lines.h"
#include "row_ops.h"
#include "angles.h"
#include "cache_write.h"
#include "merge.h"
#include "top_k.h"
#include "pooling.h"
#include "products.h"
#include "planes.h"
#include "convolution.h"
#include "depthwise.h"
#include "linear.h"
#include "linear_blocks.h"
#include "linear_dots.h"

const LayerBuild build = {
    {kLinearKernel<LinearBlocks>, run_convolution<DenseBand>},
    kLinearKernel<LinearDots>,
    widen_linear_rows,
    linear_outputs,
    find_loop,
    run_elementwise,
    run_rows,
    run_columns,
    find_angles,
    write_tokens,
    merge_rows,
    run_top_k,
    run_pool,
    run_convolution<DepthwiseBand>,
};
