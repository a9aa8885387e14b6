// Sets how this thread treats denormal results, until the end of a scope.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace anyattn {

// The far tail of a softmax is full of denormals, and on x86 each costs a hundred cycles.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  explicit FlushDenormals(bool on) : saved_(_mm_getcsr()) {
    _mm_setcsr(on ? saved_ | _MM_FLUSH_ZERO_ON : saved_ & ~_MM_FLUSH_ZERO_ON);
  }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
 public:
  explicit FlushDenormals(bool) {}
#endif
};

}  // namespace anyattn
