// Joins the splits of the keys. The grid's y is a row, and its x a column of V.
//
// Splits carry their maximum and sum, and not an lse, which a huge bias would make too coarse.

// The kernel's body

const int splits = partials_shape[3], pitch = partials_shape[4], value_dim = pitch - 2;
const int column = int(thread_position_in_grid.x);
const long row = long(thread_position_in_grid.y);
const device float* first = partials + row * splits * pitch;

float row_max = -INFINITY;
for (int i = 0; i < splits; ++i) row_max = metal::fmax(row_max, first[long(i) * pitch + value_dim]);

float sum = 0.0f, row_sum = 0.0f;
for (int i = 0; i < splits; ++i) {
  const device float* partial = first + long(i) * pitch;
  const float weight = anyattn::weight_of(partial[value_dim], row_max);
  row_sum += weight * partial[value_dim + 1];
  if (column < value_dim) sum += weight * partial[column];
}

if (column == 0) lse[row] = row_max + metal::precise::log(row_sum);
if (column < value_dim) {
  out[row * value_dim + column] = static_cast<T>(anyattn::mean_of(sum, row_sum));
}
