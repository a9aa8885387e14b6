// The k largest of each row. Whole vectors are passed over unless they beat the k-th best so far.
class RowSelection {
 public:
  RowSelection(const TopK& p, float* scratch)
      : p_(p), candidates_(reinterpret_cast<uint64_t*>(scratch)) {}

  void run(const RowIndex& row) {
    count_ = 0;
    for (int64_t first = 0; first < p_.shape[3]; first += kPiece) {
      const int64_t items = std::min(kPiece, p_.shape[3] - first);
      float spare[kPiece];
      const char* const x = packed(p_.x, row.in(p_.x, first), items, spare);
      with_dtype(p_.x.dtype, [&](auto dtype) { scan<dtype.value>(x, first, items); });
    }
    keep_the_best();
    std::sort(candidates_, candidates_ + p_.k, std::greater<>());
    for (int64_t i = 0; i < p_.k; ++i) {
      const uint32_t index = ~static_cast<uint32_t>(candidates_[i]);
      std::memcpy(row.in(p_.indices, i), &index, sizeof index);
      if (p_.values) std::memcpy(row.in(p_.values, i), row.in(p_.x, index), item_size(p_.x.dtype));
    }
  }

 private:
  static constexpr int64_t kPiece = 1024;

  // Integers in the order of the floats, where NaN is the highest and the two zeros are equal.
  static ANYATTN_INLINE Ints ranks_of(Vec x) {
    const Ints size = (Ints)abs(x);
    return size > 0x7f800000 ? Ints{} + INT32_MAX : (Ints)x < 0 ? -size : size;
  }

  template <Dtype dtype>
  void scan(const char* x, int64_t first, int64_t items) {
    // The k-th highest of the lanes' maxima is a bar that k entries are known to reach.
    if (first == 0) {
      Ints tops = Ints{} + INT32_MIN;
      for (int64_t i = 0; p_.k <= kLanes && i + kLanes <= items; i += kLanes) {
        const Ints ranks = ranks_of(load_as_float<dtype>(x + i * item_size(dtype)));
        tops = ranks > tops ? ranks : tops;
      }
      bar_ = kth_highest(tops);
    }
    for (int64_t i = 0; i < items; i += kLanes) {
      const Ints ranks = ranks_of(load_items<dtype>(x + i * item_size(dtype), items - i));
      uint64_t lanes = lanes_unequal(ranks >= bar_ ? splat(1) : Vec{}, Vec{});
      if (__builtin_expect(!lanes, 1)) continue;
      if (items - i < kLanes) lanes &= (uint64_t{1} << (items - i)) - 1;
      add(ranks, lanes, first + i);
    }
  }

  int32_t kth_highest(Ints tops) const {
    Ints reached = {};  // by how many lanes
    for (int lane = 0; lane < kLanes; ++lane) reached -= tops <= tops[lane];
    const Ints bars = reached >= static_cast<int32_t>(p_.k) ? tops : Ints{} + INT32_MIN;
    int32_t bar = INT32_MIN;
    for (int lane = 0; lane < kLanes; ++lane) bar = std::max(bar, bars[lane]);
    return bar;
  }

  // A candidate is its rank and then its inverted index, so that the earlier of equals is greater.
  void add(Ints ranks, uint64_t lanes, int64_t first) {
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctzll(lanes);
      const uint64_t rank = static_cast<uint32_t>(ranks[lane]) ^ 0x80000000u;
      candidates_[count_++] = rank << 32 | ~static_cast<uint32_t>(first + lane);
    }
    if (count_ + kLanes <= p_.candidates()) return;
    keep_the_best();
    const auto worst = static_cast<int32_t>(candidates_[p_.k - 1] >> 32 ^ 0x80000000u);
    bar_ = worst + (worst < INT32_MAX);  // An equal that comes later loses.
  }

  void keep_the_best() {
    std::nth_element(candidates_, candidates_ + p_.k - 1, candidates_ + count_, std::greater<>());
    count_ = p_.k;
  }

  const TopK& p_;
  uint64_t* const candidates_;
  int64_t count_ = 0;
  int32_t bar_ = 0;  // the least rank that can still be among the best
};

inline void run_top_k(const TopK& p, int64_t first, int64_t stop, float* scratch) {
  RowSelection selection(p, scratch);
  for (RowIndex row(p.shape, first); first < stop; ++first, row.step()) selection.run(row);
}
