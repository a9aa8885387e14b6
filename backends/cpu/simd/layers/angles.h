// The cosines and sines of rope's angles. These are found in double, because in float32 an angle at
// position 100,000 is off by 0.004.

// For the positions from `first` up to `stop`, counted through the lines. Each gets a row of the
// table, with its cosines and then its sines.
inline void find_angles(const Angles& p, int64_t first, int64_t stop, float* table) {
  constexpr double kTau = 6.283185307179586;
  const int64_t pairs = static_cast<int64_t>(p.frequencies.size());
  const double* const frequencies = p.frequencies.data();
  for (int64_t row = first; row < stop; ++row) {
    const double position = load<int64_t>(p.positions.at(row / p.length, row % p.length, 0));
    float *const cosines = table + 2 * row * pairs, *const sines = cosines + pairs;
    for (int64_t i = 0; i < pairs; ++i) {  // Compilers vectorise this loop.
      const double turns = position * frequencies[i] * (1 / kTau);
      const double x = (turns - __builtin_nearbyint(turns)) * kTau, square = x * x;
      double cosine = 1, sine = 1;  // Taylor's series err by under 1e-12, since |x| <= pi.
      UNROLLED_FOR (int n = 24; n > 0; n -= 2) {
        cosine = 1 - square * (1.0 / (n * (n - 1))) * cosine;
        sine = 1 - square * (1.0 / (n * (n + 1))) * sine;
      }
      cosines[i] = static_cast<float>(cosine), sines[i] = static_cast<float>(sine * x);
    }
  }
}
