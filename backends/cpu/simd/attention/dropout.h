// Dropout's generator, as docs/masks.md specifies it.

// MurmurHash3's finaliser, of one word or a vector of them.
template <class Word>
ANYATTN_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

inline uint32_t row_word(const Row& row) {
  const uint32_t sequence = row.sequence, query = row.query(), head = row.head;
  return mix(mix(row.p.dropout.row_counter + sequence * 0x9E3779B9u + query) + head);
}

// Of kLanes keys, from `first` on.
ANYATTN_INLINE Bits key_words(const Dropout& dropout, int64_t first) {
  return mix((Bits)lane_numbers() + (dropout.key_counter + static_cast<uint32_t>(first)));
}

// What multiplies each weight, given the sum of its row's word and its key's.
ANYATTN_INLINE Vec dropout_factors(const Dropout& dropout, Bits words) {
  return (Ints)(mix(words) >> 8) >= dropout.threshold ? splat(dropout.kept_scale) : Vec{};
}
