// How the host describes a launch. Every kernel starts with this file.
//
// MLX puts <metal_stdlib> ahead of it. Only what the specification promises is used: C++14, no
// member functions, and no knowledge of which lane holds which element of a simdgroup_matrix.

#define UNROLLED _Pragma("clang loop unroll(full)")

namespace anyattn {

enum { LANES = 32 };

// `plan` is a header, and then lines of three kinds, as the records of schedule.py lay them out.
// The grid's y counts the tiles and then the spans, and its z KV heads and slices of V's columns.
enum {
  HEADER_KV_HEADS,
  HEADER_GROUP,
  HEADER_TOKENS,  // L, the length of q
  HEADER_KEYS,    // S, the length of k
  HEADER_HEAD_DIM,
  HEADER_VALUE_DIM,
  HEADER_LEFT,
  HEADER_RIGHT,
  HEADER_TABLE_WIDTH,
  HEADER_POSITIONS_WIDTH,
  HEADER_POSITIONS_AT,  // in `tables`
  HEADER_RANGES_AT,
  HEADER_IS_LAST,  // If so the launch writes the output, and otherwise partial sums.
  HEADER_WITH_MAX,  // If so, each row's largest score follows its lse.
  HEADER_SEQUENCES,
  HEADER_TILES,
  HEADER_SIZE
};
enum {
  SEQUENCE_QUERIES,
  SEQUENCE_KEYS,
  SEQUENCE_OFFSET,
  SEQUENCE_BATCH,
  SEQUENCE_FIRST_TOKEN,
  SEQUENCE_FIRST_SLOT,
  SEQUENCE_SPLITS,
  SEQUENCE_FIRST_PARTIAL,
  SEQUENCE_SIZE
};
enum { TILE_SEQUENCE, TILE_FIRST_ROW, TILE_SPLIT, TILE_SIZE };
enum { SPAN_BATCH, SPAN_FIRST_TOKEN, SPAN_TOKENS, SPAN_SPLITS, SPAN_FIRST_PARTIAL, SPAN_SIZE };

// The entries of `settings`: `Settings` in inputs.py.
enum {
  SETTING_SCALE,
  SETTING_SOFTCAP,
  SETTING_GIVEN,
  SETTING_PAGE_SIZE,
  SETTING_IS_POOL,
  SETTING_BLOCK_QUERIES,
  SETTING_BLOCK_KEYS,
  SETTING_DROPOUT_THRESHOLD,
  SETTING_KEPT_SCALE,
  SETTING_ROW_COUNTER,
  SETTING_KEY_COUNTER,
  SETTING_LISTED_KEYS,
  SETTING_MODS_AT,  // in `settings`
  SETTING_SIZE
};

// The bits of SETTING_GIVEN: `GIVEN` in inputs.py. An input that isn't given must not be read.
enum {
  GIVEN_MASK = 1,
  GIVEN_BIAS = 2,
  GIVEN_WIDE_BIAS = 4,
  GIVEN_SLOPES = 8,
  GIVEN_SINKS = 16,
  GIVEN_SCALES = 32,
  GIVEN_POSITIONS = 64,
  GIVEN_RANGES = 128,
  GIVEN_BLOCKS = 256,
  GIVEN_CENTERS = 512,
  GIVEN_DROPOUT = 1024,
  GIVEN_INDICES = 2048
};

inline const device int64_t* sequence_line(const device int64_t* plan, long index) {
  return plan + int(HEADER_SIZE) + index * int(SEQUENCE_SIZE);
}

inline const device int64_t* tile_line(const device int64_t* plan, long index) {
  return sequence_line(plan, plan[HEADER_SEQUENCES]) + index * int(TILE_SIZE);
}

inline const device int64_t* span_line(const device int64_t* plan, long index) {
  return tile_line(plan, plan[HEADER_TILES]) + index * int(SPAN_SIZE);
}

inline bool has_span(const device int64_t* plan, uint3 place) {
  return long(place.y) >= plan[HEADER_TILES];
}

}  // namespace anyattn
