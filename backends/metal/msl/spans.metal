// Finishes the rows that earlier launches left as partial sums, and zeroes the padding.
//
// A sequence's partial sums are [queries, Hq, splits, Dv + 2]: sums, then a maximum and a total.
// They carry those two, and not an lse, which a huge bias would make too coarse.

namespace anyattn {

// exp(score - row_max). Until a row sees a key its maximum is -inf, which would make that NaN.
inline float weight_of(float score, float row_max) {
  return metal::precise::exp2((score - (row_max == -INFINITY ? 0.0f : row_max)) * M_LOG2E_F);
}

inline float mean_of(float sum, float row_sum) { return row_sum == 0.0f ? 0.0f : sum / row_sum; }

// A maximum passes over NaN, and the sum doesn't.
inline void write_lse(const device int64_t* plan, device float* lse, long index, float row_max,
                      float row_sum) {
  const bool with_max = plan[HEADER_WITH_MAX] != 0;
  lse[with_max ? 2 * index : index] = row_max + metal::precise::log(row_sum);
  if (with_max) lse[2 * index + 1] = row_max + 0.0f * row_sum;
}

// One KV head's rows of a span, in COLUMNS columns. A simdgroup takes a row, and a lane a column.
template <int COLUMNS, int SIMDGROUPS, typename T>
inline void merge_span(const device int64_t* plan, const device float* earlier, device T* out,
                       device float* lse, uint3 place, int simdgroup, int lane) {
  const int kv_heads = int(plan[HEADER_KV_HEADS]), group = int(plan[HEADER_GROUP]);
  const int value_dim = int(plan[HEADER_VALUE_DIM]);
  const long q_heads = long(kv_heads) * group, pitch = value_dim + 2;
  const int kv_head = int(place.z) % kv_heads, first_column = int(place.z) / kv_heads * COLUMNS;
  const int stop_column = metal::min(first_column + COLUMNS, value_dim);
  const device int64_t* span = span_line(plan, long(place.y) - plan[HEADER_TILES]);
  const int splits = int(span[SPAN_SPLITS]), rows = int(span[SPAN_TOKENS]) * group;

  for (int row = simdgroup; row < rows; row += SIMDGROUPS) {
    const int token = row / group, head = kv_head * group + row % group;
    const long index =
        (span[SPAN_BATCH] * q_heads + head) * plan[HEADER_TOKENS] + span[SPAN_FIRST_TOKEN] + token;
    const device float* first =
        earlier + (span[SPAN_FIRST_PARTIAL] + (token * q_heads + head) * splits) * pitch;

    float row_max = -INFINITY, row_sum = 0.0f;
    for (int i = 0; i < splits; ++i) row_max = metal::fmax(row_max, first[i * pitch + value_dim]);
    for (int i = 0; i < splits; ++i) {
      const device float* totals = first + i * pitch + value_dim;
      row_sum += weight_of(totals[0], row_max) * totals[1];
    }
    if (first_column + lane == 0) write_lse(plan, lse, index, row_max, row_sum);

    for (int column = first_column + lane; column < stop_column; column += LANES) {
      float sum = 0.0f;
      for (int i = 0; i < splits; ++i) {
        sum += weight_of(first[i * pitch + value_dim], row_max) * first[i * pitch + column];
      }
      out[index * value_dim + column] = static_cast<T>(mean_of(sum, row_sum));
    }
  }
}

}  // namespace anyattn
