// The kernels that differ where a processor multiplies bfloat16. A lane of a Vec may then hold a
// pair of them. A build includes this in its own namespace,
// after defining all that kernels.h lists, and:
//
//   dot_pairs(a, b, sums)          in each lane, adds both products of a's pair with b's
//   round_in_order(a, b)           a0 a1 ... b0 b1 ..., as bfloat16
//   round_to_pairs(a, b)           a0 b0 a1 b1 ..., as bfloat16
//   load_zipped_bytes(a, b)        a0 b0 a1 b1 ..., for bytes
//   widen_fp8(codes, first, second)  the halves of each piece, as bfloat16; like `load_as_float`,
//                                  it gives 1/256 of their values

// Each header builds on those before it.
#include "vectors/vec_math.h"
#include "vectors/convert.h"
#include "layers/functions.h"
#include "attention/tiles.h"
#include "attention/rows.h"
#include "attention/visibility.h"
#include "attention/dropout.h"
#include "attention/mod_ops.h"
#include "attention/mod_machine.h"
#include "attention/pair_terms.h"
#include "attention/block_products.h"
#include "attention/row_blocks.h"
#include "attention/prefill.h"
#include "attention/vjp.h"
#include "attention/decode_pass.h"
#include "attention/decode_pair_products.h"
#include "attention/center_scores.h"
#include "attention/decode.h"

const Build build = {
    kDecodeRows,
    RowBlocks::kBlockRows,
    {scratch_floats<Decode<DecodeProducts>>, run_task<Decode<DecodeProducts>>,
     DecodeProducts::takes},
    {scratch_floats<Prefill>, run_task<Prefill>, Terms::takes},
    {},
    {scratch_floats<Vjp>, run_task<Vjp>, Terms::takes},
    {},
    nullptr,
};
