// Which keys of a tile a row sees: a bit for each. Every way of hiding a key ends up here.

inline uint64_t mask_bits(const char* from, int64_t stride, int count) {
  if (stride == 1 && count == kTileKeys) return nonzero_bytes(from);
  uint64_t bits = 0;
  for (int j = 0; j < count; ++j) bits |= uint64_t{from[j * stride] != 0} << j;
  return bits;
}

ANYATTN_INLINE uint64_t range_bits(KeyRange keys, const Tile& tile) {
  return bit_range(keys.first - tile.first, keys.stop - tile.first, tile.count);
}

// What one line of the block mask shows.
inline uint64_t block_bits(const BlockMask& mask, const char* line, const Tile& tile) {
  const int64_t stride = mask.entries.strides[3];
  if (mask.keys == 1) return mask_bits(line + tile.first * stride, stride, tile.count);
  uint64_t bits = 0;
  for (int64_t column = tile.first / mask.keys; column * mask.keys < tile.stop(); ++column)
    if (line[column * stride])
      bits |= range_bits({column * mask.keys, (column + 1) * mask.keys}, tile);
  return bits;
}

// If there is a bias and any key is visible, the row's part of it is left in `bias`.
ANYATTN_INLINE uint64_t visible_keys(const Row& row, const Tile& tile, float* bias) {
  const Problem& p = row.p;
  if (tile.listed) return bit_range(0, tile.count, kTileKeys);
  uint64_t visible = tile.keys_between(row.position - p.left, row.position + p.right);
  if (const KeyRange* ranges = p.ranges_of(p.sequences[row.sequence]))
    visible &= range_bits(ranges[row.query()], tile);
  if (p.block_mask && visible)
    visible &= block_bits(p.block_mask, p.block_mask.line(row.sequence, row.head, row.token), tile);
  if (p.mask && visible)
    visible &= mask_bits(row.in(p.mask, tile.first), p.mask.strides[3], tile.count);
  if (!p.bias || !visible) return visible;

  read_row(p.bias, row.in(p.bias, tile.first), tile.count, bias);
  if (p.extra_bias) {
    float extra[kTileKeys];
    read_row(p.extra_bias, row.in(p.extra_bias, tile.first), tile.count, extra);
    for (int j = 0; j < tile.count; j += kLanes) store(bias + j, load(bias + j) + load(extra + j));
  }
  uint64_t finite = 0;
  for (int j = 0; j < tile.count; j += kLanes)
    finite |= lanes_unequal(load(bias + j), splat(-INFINITY)) << j;
  return visible & finite;
}

// Judges a tile for some consecutive rows at once, by the band, the key ranges and the block mask.
// For most tiles, that saves asking each row.
class Sight {
 public:
  struct Verdict {
    uint64_t any;  // no row sees a key outside these
    uint64_t all;  // only a mask or a bias can hide one of these from a row
  };

  Sight(const Problem& p, const Task& task, int first_row, int rows)
      : Sight(p, task, Row(p, task, first_row), Row(p, task, first_row + rows - 1)) {}

  ANYATTN_INLINE Verdict of(const Tile& tile) const {
    uint64_t any = tile.keys_between(earliest_ - p_.left, latest_ + p_.right);
    uint64_t all = tile.keys_between(latest_ - p_.left, earliest_ + p_.right);
    if (!p_.is_sparse()) return {any, all};
    any &= range_bits(ranges_.any, tile), all &= range_bits(ranges_.all, tile);
    if (!any || !p_.block_mask) return {any, all};
    uint64_t shown = 0;
    for (int64_t head = 0; head < lines_.heads(); ++head)
      for (int64_t index = 0; index < lines_.lines(); ++index) {
        const uint64_t bits = block_bits(p_.block_mask, lines_.line(head, index), tile);
        shown |= bits, all &= bits;
      }
    return {any & shown, all};
  }

 private:
  Sight(const Problem& p, const Task& task, const Row& first, const Row& last)
      : p_(p),
        earliest_(first.position),
        latest_(last.position),
        ranges_(p, task.sequence, first.query(), last.query()),
        lines_(p, task, first.query(), last.query()) {}

  const Problem& p_;
  const int64_t earliest_, latest_;  // of the rows' positions
  const JointRanges ranges_;
  const MaskLines lines_;
};

// The part of a tile that holds all of its visible keys, of which there must be one.
struct KeySpan {
  int first, stop;
  explicit KeySpan(uint64_t visible)
      : first(__builtin_ctzll(visible)), stop(64 - __builtin_clzll(visible)) {}
};
