// The one source of every build of the layers. It needs the vector functions that ../kernels.h
// lists.

// Each header builds on those before it.
#include "../vectors/vec_math.h"
#include "../vectors/convert.h"
#include "linear.h"
#include "linear_blocks.h"
#include "row_ops.h"

const LayerBuild build = {
    LinearBlocks::kOutputs, widen_linear_rows, linear_outputs,
    linear_scratch_floats,  run_linear_task,   run_rows,
};
