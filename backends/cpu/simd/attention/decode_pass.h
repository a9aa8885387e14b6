// What the decode kernel hands to its products.

// K or V.
struct DecodeOperand {
  const View& view;
  int64_t dim, padded, bytes;

  DecodeOperand(const View& view, int64_t dim)
      : view(view),
        dim(dim),
        padded(round_up(dim, kLanes)),
        bytes(items_of(view.dtype, dim) * item_size(view.dtype)) {}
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

// Fetches a pass's later slab, a little at a time. Several passes may share the work.
class SlabFetcher {
 public:
  SlabFetcher(const Pass& pass, int64_t token_bytes)
      : run_(pass.ahead),
        gap_(pass.ahead_gap),
        stride_(pass.ahead_stride),
        run_bytes_(stride_ == token_bytes ? kUnbounded : token_bytes) {}

  // Goes on through each half of the slab, by `bytes` >> `sharing`.
  template <int bytes>
  ANYATTN_INLINE void advance(int sharing) {
    UNROLLED_FOR (int i = 0; i < bytes; i += 64) {
      fetch(run_ + done_), fetch(run_ + done_ + gap_);
      done_ += std::min(bytes, 64) >> sharing;
      if (__builtin_expect(done_ >= run_bytes_, false)) run_ += stride_, done_ = 0;
    }
  }

 private:
  uintptr_t run_;
  int64_t gap_, stride_, run_bytes_, done_ = 0;
};
