// Where a task's keys lie: in one array, or in pages.

// Bits `first` to `stop`, of those below `count`.
ANYATTN_INLINE uint64_t bit_range(int64_t first, int64_t stop, int count) {
  first = std::max<int64_t>(first, 0);
  stop = std::min<int64_t>(stop, count);
  return first < stop ? ~uint64_t{0} >> (64 - (stop - first)) << first : 0;
}

// One head's part of a tile of K or V.
struct Tokens {
  const char* base;
  const int64_t* offsets;  // in bytes

  const char* operator[](int64_t j) const { return base + offsets[j]; }
};

// Where a tile's tokens lie in K or in V, for any head.
struct Places {
  int64_t first;           // in bytes
  const int64_t* offsets;  // from the first: the problem's even ones, or else `uneven`
  int64_t uneven[kTileKeys];

  Tokens in(const View& view, int64_t head) const { return {view.at(0, head, 0) + first, offsets}; }
};

// Consecutive keys of a sequence, which may lie in several pages; or of a task's listed keys.
struct Tile {
  // The last key's offsets are repeated up to a multiple of this, so keys can be read in groups.
  static constexpr int kGroup = 4;

  int64_t first;
  int count;                 // 0 past the task's last key
  int64_t page, slot;        // of the first key; without pages, its sequence and token
  const int64_t* positions;  // null where key j is at j
  Places k, v;
  const int64_t* listed;  // the keys, if they are listed; each then has a slot and a position below
  int64_t slots[kTileKeys], listed_positions[kTileKeys];  // a slot counts through all the pages

  int64_t stop() const { return first + count; }
  int64_t key(int j) const { return listed ? listed[j] : first + j; }
  int64_t stop_key() const { return key(count - 1) + 1; }
  int64_t slot_of(int j) const { return listed ? slots[j] : slot + j; }
  int64_t position(int j) const { return positions ? positions[j] : first + j; }
  Tokens keys(const Problem& p, int64_t head) const { return k.in(p.k, head); }
  Tokens values(const Problem& p, int64_t head) const { return v.in(p.v, head); }

  // A bit for each key whose position is from `low` to `high`, both included.
  uint64_t keys_between(int64_t low, int64_t high) const {
    if (!positions) return bit_range(low - first, high + 1 - first, count);
    return bit_range(count_before(positions, count, low), count_before(positions, count, high + 1),
                     count);
  }

  // Each key's position less the first key's, padded with zeros to a whole tile.
  void distances(float* to) const {
    for (int j = 0; j < kTileKeys; ++j) to[j] = j < count ? position(j) - position(0) : 0;
  }
};

// Steps through a task's keys, and over those that the block mask hides from all of its rows. It
// knows the next tile too, so that kernels can fetch it ahead.
class TileWalk {
 public:
  TileWalk(const Problem& p, const Task& task) : p_(p), task_(task), lines_(p, task) {
    locate(tiles_[0], task.first_key);
    locate(tiles_[1], tiles_[0].stop());
  }

  const Tile& tile() const { return tiles_[current_]; }
  const Tile& next() const { return tiles_[current_ ^ 1]; }
  void advance() {
    locate(tiles_[current_], next().stop());
    current_ ^= 1;
  }

 private:
  void locate(Tile& tile, int64_t first) const {
    const Sequence& sequence = p_.sequences[task_.sequence];
    if (task_.listed) return locate_listed(tile, sequence, first);
    if (p_.block_mask) {
      const int64_t shown = lines_.shown_after({first, task_.stop_key}, 0);
      first = shown < task_.stop_key ? std::max(first, sequence.tile_start(shown)) : shown;
    }
    const int64_t along = sequence.first_slot + first, room = kTileKeys - along % kTileKeys;
    tile.first = first, tile.listed = nullptr;
    tile.count = static_cast<int>(std::min(room, task_.stop_key - first));
    if (!tile.count) return;
    const int64_t* positions = p_.positions_of(sequence);
    tile.positions = positions ? positions + first : nullptr;

    const int32_t* pages = nullptr;
    int64_t in_first_page = tile.count;
    if (p_.page_size) {
      pages = p_.table.data() + sequence.first_page + along / p_.page_size;
      tile.page = *pages, tile.slot = along % p_.page_size;
      in_first_page = std::min(in_first_page, p_.page_size - tile.slot);
    } else {
      tile.page = task_.sequence, tile.slot = sequence.key_start + first;
    }
    tile.k.first = tile.page * p_.k.strides[0] + tile.slot * p_.k.strides[2];
    tile.v.first = tile.page * p_.v.strides[0] + tile.slot * p_.v.strides[2];
    const bool is_even = in_first_page == tile.count && tile.count % Tile::kGroup == 0;
    tile.k.offsets = is_even ? p_.k_offsets : tile.k.uneven;
    tile.v.offsets = is_even ? p_.v_offsets : tile.v.uneven;
    if (is_even) return;
    find_offsets(p_.k, tile, pages, in_first_page, tile.k.uneven);
    find_offsets(p_.v, tile, pages, in_first_page, tile.v.uneven);
  }

  void locate_listed(Tile& tile, const Sequence& sequence, int64_t first) const {
    tile.first = first, tile.listed = task_.listed + first;
    tile.count = static_cast<int>(std::min<int64_t>(kTileKeys, task_.stop_key - first));
    tile.page = tile.k.first = tile.v.first = 0;
    tile.k.offsets = tile.k.uneven, tile.v.offsets = tile.v.uneven;
    tile.positions = tile.listed_positions;
    const int64_t* const positions = p_.positions_of(sequence);
    for (int j = 0; j < round_up(tile.count, Tile::kGroup); ++j) {
      const int64_t key = tile.listed[std::min(j, tile.count - 1)];
      int64_t page = task_.sequence, slot = sequence.key_start + key;
      if (const int64_t size = p_.page_size, along = sequence.first_slot + key; size)
        page = p_.table[sequence.first_page + along / size], slot = along % size;
      tile.slots[j] = page * p_.page_size + slot;
      tile.listed_positions[j] = positions ? positions[key] : key;
      tile.k.uneven[j] = page * p_.k.strides[0] + slot * p_.k.strides[2];
      tile.v.uneven[j] = page * p_.v.strides[0] + slot * p_.v.strides[2];
    }
  }

  void find_offsets(const View& view, const Tile& tile, const int32_t* pages, int64_t in_first_page,
                    int64_t* offsets) const {
    const int64_t stride = view.strides[2], count = tile.count;
    for (int64_t j = 0, stop = in_first_page, offset = 0;;) {
      for (; j < stop; ++j, offset += stride) offsets[j] = offset;
      if (j == count) break;
      offset = (*++pages - tile.page) * view.strides[0] - tile.slot * stride;
      stop = std::min(j + p_.page_size, count);
    }
    // Clang 22 miscompiles a loop that copies each from the one before.
    std::fill(offsets + count, offsets + round_up(count, Tile::kGroup), +offsets[count - 1]);
  }

  const Problem& p_;
  const Task& task_;
  const MaskLines lines_;
  Tile tiles_[2];
  int current_ = 0;
};

// The size of a token, or 0 if its items lie apart.
inline int64_t bytes_to_fetch(const View& view, int64_t dim) {
  return view.strides[3] == item_size(view.dtype) ? items_of(view.dtype, dim) * view.strides[3] : 0;
}

ANYATTN_INLINE void fetch_bytes(const char* from, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(from), stop = first + bytes;
  for (uintptr_t line = first & -uintptr_t{64}; line < stop; line += 64) fetch(line);
}

// Up to N runs of memory that will soon be read. A kernel fetches a few at a time between its other
// work.
template <int N>
class FetchQueue {
 public:
  void clear() { next_ = stop_ = 0; }
  void add(const char* from, int64_t bytes) { runs_[stop_++] = {from, bytes}; }
  ANYATTN_INLINE void fetch_some() {
    for (const int stop = std::min(next_ + 4, stop_); next_ < stop; ++next_)
      fetch_bytes(runs_[next_].from, runs_[next_].bytes);
  }

 private:
  struct {
    const char* from;
    int64_t bytes;
  } runs_[N];
  int next_ = 0, stop_ = 0;
};

// Converts a tile's K or V into rows of `stride` floats.
inline void pack_tile(const View& view, Tokens from, int count, int64_t dim, float* to,
                      int64_t stride) {
  const int64_t item_stride = view.strides[3];
  if (view.dtype == Dtype::kInt4) {
    for (int j = 0; j < count; ++j) widen_four_bits(from[j], item_stride, dim, to + j * stride);
    return;
  }
  with_stored_dtype(view.dtype, [&](auto dtype) {
    for (int j = 0; j < count; ++j)
      widen_items<dtype.value>(from[j], item_stride, dim, to + j * stride);
  });
}

// What each token's codes must be multiplied by, once read. Padded with zeros to whole vectors.
// Pages of codes hold whole tiles.
inline void read_scales(const View& scales, Dtype codec, int64_t head, const Tile& tile,
                        float* to) {
  if (tile.listed) {
    for (int j = 0; j < round_up(tile.count, kLanes); ++j)
      to[j] = j < tile.count ? load<float>(scales.at(0, head, tile.slots[j])) : 0;
  } else {
    const char* from = scales.at(tile.page, head, tile.slot);
    widen_items<Dtype::kFloat32>(from, scales.strides[2], tile.count, to);
  }
  if (codec == Dtype::kFloat8)
    for (int j = 0; j < tile.count; j += kLanes) store(to + j, load(to + j) * 256.f);
}

// Calls f(center, first, stop) for each run of a tile's keys that has one center.
template <class F>
ANYATTN_INLINE void for_each_center(const Problem& p, int64_t sequence, const Tile& tile, F f) {
  const int64_t* const keys = p.center_keys.data();
  const int64_t* const end = keys + p.sequences[sequence].stop_center;
  const int64_t* next = keys + p.sequences[sequence].first_center;
  for (int first = 0, stop; first < tile.count; first = stop) {
    next = std::upper_bound(next, end, tile.key(first));
    if (next == end || *next >= tile.stop_key())
      stop = tile.count;
    else
      stop = tile.listed ? count_before(tile.listed, tile.count, *next) : *next - tile.first;
    f(next - 1 - keys, first, stop);
  }
}

// Reads a center, padded to whole vectors.
inline void read_center(const Problem& p, int64_t head, int64_t center, float* to) {
  read_row(p.key_centers, p.key_centers.at(0, head, center), p.head_dim, to);
}
