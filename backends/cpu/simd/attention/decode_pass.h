// What the decode kernel hands to its products.

// K or V.
struct DecodeOperand {
  const View& view;
  int64_t dim, padded, bytes;

  DecodeOperand(const View& view, int64_t dim)
      : view(view), dim(dim), padded(round_up(dim, kLanes)), bytes(dim * item_size(view.dtype)) {}
};

// One pass over some keys of a tile, for some rows and columns.
struct Pass {
  Tokens tokens;
  int first_key, stop_key;
  // Memory is kept busy all along, with two streams because it serves those faster than one. The
  // pass's n-th pair of keys fetches from `ahead + n * ahead_stride`, and from `ahead_gap` beyond.
  uintptr_t ahead = 0;
  int64_t ahead_stride = 0, ahead_gap = 0;
  int64_t ahead_part = 0;  // how far `ahead` moves for each further part of the columns
  // Where the later keys are scattered, key j fetches from `tokens.base + scattered[j]` instead.
  const int64_t* scattered = nullptr;
  uint64_t blanked = 0;  // the keys whose values are read as zeros

  // For products that can't spread these fetches through their work.
  void fetch_scattered(int64_t bytes) const {
    for (int j = first_key; scattered && j < stop_key; ++j)
      fetch_bytes(tokens.base + scattered[j], bytes);
  }
};
