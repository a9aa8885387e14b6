// Joins the splits of the keys. The grid's y is a row, and its x a column of V.
//
// Splits carry their peak and total, and not an lse, which a huge bias would make too coarse.

// The kernel's body

const int splits = partials_shape[3], pitch = partials_shape[4], value_dim = pitch - 2;
const int column = int(thread_position_in_grid.x);
const long row = long(thread_position_in_grid.y);
const device float* first = partials + row * splits * pitch;

float peak = -INFINITY;
for (int i = 0; i < splits; ++i) peak = metal::fmax(peak, first[long(i) * pitch + value_dim]);

float sum = 0.0f, total = 0.0f;
for (int i = 0; i < splits; ++i) {
  const device float* partial = first + long(i) * pitch;
  const float weight = anyattn::weight_of(partial[value_dim], peak);
  total += weight * partial[value_dim + 1];
  if (column < value_dim) sum += weight * partial[column];
}

if (column == 0) lse[row] = peak + metal::precise::log(total);
if (column < value_dim) {
  out[row * value_dim + column] = static_cast<T>(anyattn::mean_of(sum, total));
}
