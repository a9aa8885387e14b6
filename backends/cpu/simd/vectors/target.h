// Macros for compiling a part of a file for an instruction set.
#pragma once

#define ANYATTN_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define ANYATTN_BEGIN_TARGET(features) \
  ANYATTN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ANYATTN_END_TARGET ANYATTN_PRAGMA(clang attribute pop)
#else
#define ANYATTN_BEGIN_TARGET(features) \
  ANYATTN_PRAGMA(GCC push_options) ANYATTN_PRAGMA(GCC target(features))
#define ANYATTN_END_TARGET ANYATTN_PRAGMA(GCC pop_options)
#endif

#define ANYATTN_INLINE inline __attribute__((always_inline))
// For loops over arrays of vectors that must live in registers.
#define UNROLLED_FOR ANYATTN_PRAGMA(GCC unroll 16) for
