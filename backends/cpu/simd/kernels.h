// The one source of every build. A build includes this in its own namespace, after defining:
//
//   kLanes, kRegisters
//   splat(x), fma(a, b, c)        all lanes x; a * b + c
//   max(a, b), max_of_lanes(x)    either operand may come out if one is NaN
//   fraction(x)                   x - floor(x); 0 for -inf and NaN for NaN
//   times_two_to_floor(a, x)      a * 2^floor(x), for x <= 0
//   from_float16, to_float16, load_bfloat16, load_int8
//   load_signed_bytes(from)       kLanes bytes, each extended to 16 bits
//   lanes_unequal(a, b)           a bit for each lane
//   nonzero_bytes(from)           a bit for each of 64 bytes
//   store_sums(to, a, b, c, d)    the sum of each vector's lanes, as four floats
//   zip(a, b, low, high)          a0 b0 a1 b1 ..., over two vectors
//   min(a, b), square_root(x)     as for the layers
//   zip_pieces<size>(a, b, low, high)       `zip` within each "piece" of 16 bytes, by `size` bytes
//   load_pieces(rows, byte, first, second)  two pieces from each of rows 0, 4, 8 ..., side by side
//
// and what attention/decode_integer_products.h lists.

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
#include "attention/float_terms.h"
#include "attention/block_products.h"
#include "attention/row_blocks.h"
#include "attention/prefill.h"
#include "attention/jvp.h"
#include "attention/vjp.h"
#include "attention/mass.h"
#include "attention/decode_pass.h"
#include "attention/decode_products.h"
#include "attention/decode_integer_products.h"
#include "attention/center_scores.h"
#include "attention/decode.h"

inline size_t decode_scratch_floats(const Problem& p, int heads, int rows) {
  return IntegerProducts::takes(p) ? scratch_floats<Decode<IntegerProducts>>(p, heads, rows)
                                   : scratch_floats<Decode<DecodeProducts>>(p, heads, rows);
}

inline void run_decode(const Problem& p, const Task& task, float* memory, StopCheck& stop_check) {
  if (IntegerProducts::takes(p))
    return run_task<Decode<IntegerProducts>>(p, task, memory, stop_check);
  run_task<Decode<DecodeProducts>>(p, task, memory, stop_check);
}

const Build build = {
    kDecodeRows,
    RowBlocks::kBlockRows,
    {decode_scratch_floats, run_decode},
    {scratch_floats<Prefill>, run_task<Prefill>},
    {scratch_floats<Jvp>, run_task<Jvp>},
    {scratch_floats<Vjp>, run_task<Vjp>},
    {scratch_floats<Mass>, run_task<Mass>},
    merge_partials,
};
