// Dropout's generator, as docs/masks.md specifies it.

namespace anyattn {

inline uint mixed(uint x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

inline uint row_word(const device int32_t* settings, int sequence, int head, int query) {
  const uint counter = uint(settings[SETTING_ROW_COUNTER]) + uint(sequence) * 0x9E3779B9u;
  return mixed(mixed(counter + uint(query)) + uint(head));
}

// 0 for a weight that is dropped, and 1 / (1 - p) for one that stays.
inline float dropout_factor(const device int32_t* settings, uint word, int key) {
  const uint key_word = mixed(uint(settings[SETTING_KEY_COUNTER]) + uint(key));
  const bool stays = (mixed(word + key_word) >> 8) >= uint(settings[SETTING_DROPOUT_THRESHOLD]);
  return stays ? as_type<float>(settings[SETTING_KEPT_SCALE]) : 0.0f;
}

}  // namespace anyattn
