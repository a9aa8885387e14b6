// The one source of every build of the ops that carry a state. It needs the vector functions that
// ../layers/layer_kernels.h lists.

// Each header builds on those before it.
#include "../vectors/vec_math.h"
#include "../vectors/convert.h"
#include "../layers/items.h"
#include "../layers/functions.h"
#include "matrices.h"
#include "delta_chunk.h"
#include "delta.h"
#include "delta_vjp.h"
#include "causal_conv.h"

const RecurrentBuild build = {
    delta_floats, run_delta, delta_vjp_floats, run_delta_vjp,
    conv_floats,  run_conv,  conv_vjp_floats,  run_conv_vjp,
};
