// The rules of the contract: which keys a row sees, and what their scores are.

namespace anyattn {

template <typename A>
inline int position_of(const thread A& a, const thread Task& t, int key) {
  return (t.given & GIVEN_POSITIONS) ? a.tables[t.positions_start + key] : key;
}

template <typename A>
inline bool sees_block(const thread A& a, const thread Task& t, const thread Row& r, int block) {
  return element_of(a.blocks, t.sequence, r.head, r.query / t.block_queries, block);
}

template <typename A>
inline ModPair mod_pair(const thread A& a, const thread Task& t, const thread Row& r, int key) {
  const device int32_t* words = a.settings + a.settings[SETTING_MODS_AT];
  const device int32_t* line = words + words[MOD_LINES_AT] + 3 * t.sequence;
  return ModPair{words, line[0], r.head, line[1] + r.query, line[2] + position_of(a, t, key)};
}

// Whether whole tiles may be hidden between the task's first key and its last.
inline bool is_sparse(const thread Task& t) {
  return HAS_MASK_MOD != 0 || (t.given & (GIVEN_RANGES | GIVEN_BLOCKS | GIVEN_INDICES)) != 0;
}

// False if the row's range, window, blocks or mask mod hide all of the keys from `first` up to `stop`.
template <typename A>
inline bool may_see(const thread A& a, const thread Task& t, const thread Row& r, int first,
                    int stop) {
  first = metal::max(first, r.start);
  const int last = metal::min(stop, r.stop) - 1;
  if (last < first) return false;
  if (position_of(a, t, last) < r.earliest || position_of(a, t, first) > r.latest) return false;
  if (HAS_MASK_MOD != 0) {
    while (first <= last && !mod_shows(mod_pair(a, t, r, first))) ++first;
    if (first > last) return false;
  }
  if (!(t.given & GIVEN_BLOCKS)) return true;
  for (int block = first / t.block_keys; block <= last / t.block_keys; ++block) {
    if (sees_block(a, t, r, block)) return true;
  }
  return false;
}

// What the mods are given.
template <typename A>
inline float unmodded_score(const thread A& a, const thread Task& t, const thread Row& r, int key,
                            float product) {
  if (key < r.start || key >= r.stop) return -INFINITY;
  const int position = position_of(a, t, key);
  if (position < r.earliest || position > r.latest) return -INFINITY;

  float score = product;
  if (t.softcap != 0.0f) score = t.softcap * metal::precise::tanh(score / t.softcap);
  if (t.given & GIVEN_SLOPES) {
    score -= r.slope * (metal::fabs(float(position - r.position)) + r.beyond);
  }
  if (!(t.given & (GIVEN_BLOCKS | GIVEN_MASK | GIVEN_BIAS | GIVEN_WIDE_BIAS))) return score;

  if ((t.given & GIVEN_BLOCKS) && !sees_block(a, t, r, key / t.block_keys)) return -INFINITY;
  if ((t.given & GIVEN_MASK) && !element_of(a.mask, t.sequence, r.head, r.query, key)) {
    return -INFINITY;
  }
  float added = 0.0f;
  if (t.given & GIVEN_BIAS) {
    added += number_of(element_of(a.bias, t.sequence, r.head, r.query, key));
  }
  if (t.given & GIVEN_WIDE_BIAS) {
    added += element_of(a.wide_bias, t.sequence, r.head, r.query, key);
  }
  return added == -INFINITY ? -INFINITY : score + added;
}

// The score for a scaled product of q and k. A hidden key's is -inf, even if its product is NaN.
template <typename A>
inline float score_of(const thread A& a, const thread Task& t, const thread Row& r, int key,
                      float product) {
  const float score = unmodded_score(a, t, r, key, product);
  if (HAS_MODS == 0 || score == -INFINITY) return score;
  const ModPair pair = mod_pair(a, t, r, key);
  return mod_shows(pair) ? mod_score(pair, score) : -INFINITY;
}

// What multiplies a key's value. A row's sum counts the weight as it was.
template <typename A>
inline float after_dropout(const thread A& a, const thread Task& t, const thread Row& r, int key,
                           float weight) {
  return (t.given & GIVEN_DROPOUT) ? weight * dropout_factor(a.settings, r.word, key) : weight;
}

}  // namespace anyattn
