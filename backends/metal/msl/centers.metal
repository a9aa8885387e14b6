// A quantised cache's key centers. Each serves a run of one sequence's keys.
//
// After its own entries, `settings` has the bounds [N + 1] and the first keys [C] of `KeyCenters`.

namespace anyattn {

struct CenterRun {
  int first, stop;  // of its keys
  int center;
  float shift;  // what its center adds to the products of this lane's row
};

inline CenterRun no_run() { return CenterRun{0, 0, 0, 0.0f}; }

inline bool has_key(const thread CenterRun& run, int key) {
  return key >= run.first && key < run.stop;
}

// The run that has this key, as yet without its shift.
template <typename A>
inline CenterRun run_of(const thread A& a, const thread Task& t, int key) {
  const device int32_t* bounds = a.settings + int(SETTING_SIZE);
  const device int32_t* first_keys = bounds + a.plan[HEADER_SEQUENCES] + 1;
  const int end = bounds[t.sequence + 1];
  int low = bounds[t.sequence], high = end;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (first_keys[middle] <= key) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return CenterRun{first_keys[low], high < end ? first_keys[high] : int(LAST_POSITION), low, 0.0f};
}

// One of `parts` terms, which add up to the row's scaled query times a center.
template <typename A>
inline float shift_term(const thread A& a, const thread Task& t, const thread Row& r, int center,
                        int part, int parts) {
  const long start = start_of(a.centers, 0, t.kv_head, center);
  float term = 0.0f;
  for (int column = 4 * part; column < t.head_dim; column += 4 * parts) {
    float query[4], entries[4];
    read_query(query, a, t, r, column);
    read_columns<4>(entries, a.centers, start, column, t.head_dim);
    UNROLLED for (int i = 0; i < 4; ++i) term += query[i] * entries[i];
  }
  return term;
}

}  // namespace anyattn
