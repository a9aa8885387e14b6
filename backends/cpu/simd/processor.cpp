// Asks the processor which instruction sets it has.
#include "builds.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace anyattn {

#if defined(__x86_64__)
namespace {

// `__builtin_cpu_supports` needs a library that not every toolchain has, and an initialiser that
// Apple's linker runs after ours.
struct Cpuid {
  unsigned a = 0, b = 0, c = 0, d = 0;

  explicit Cpuid(unsigned leaf, unsigned part = 0) {
    __get_cpuid_count(leaf, part, &a, &b, &c, &d);
  }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// A bit for each kind of register that the operating system saves.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#if defined(__APPLE__)
  low |= 0xe0;  // macOS turns AVX-512's on at their first use.
#endif
  return low;
}

}  // namespace

std::vector<std::string_view> processor_sets() {
  const Cpuid basic(1), extended(7);
  if (!has(basic.c, bit_OSXSAVE | bit_FMA | bit_F16C) || !has(extended.b, bit_AVX2)) return {};
  const unsigned saved = saved_registers();
  if (!has(saved, 0x06)) return {};
  if (!has(saved, 0xe0) ||
      !has(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    return {"avx2"};
  if (!has(extended.c, bit_AVX512VBMI) || extended.a < 1 || !has(Cpuid(7, 1).a, bit_AVX512BF16))
    return {"avx512", "avx2"};
  // It has been timed only on AMD's. Intel's are documented to multiply float32 faster.
  if (Cpuid(0).b == signature_AMD_ebx) return {"avx512_bf16", "avx512", "avx2"};
  return {"avx512", "avx512_bf16", "avx2"};
}

bool has_integer_dot() {
  static const bool has_vnni = has(Cpuid(7).c, bit_AVX512VNNI);
  return has_vnni;
}

#elif defined(__aarch64__)

bool has_integer_dot() {
#if defined(__linux__)
  constexpr unsigned long kHasDot = 1 << 20;  // HWCAP_ASIMDDP
  static const bool has_dot = getauxval(AT_HWCAP) & kHasDot;
  return has_dot;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

std::vector<std::string_view> processor_sets() {
#if defined(__linux__)
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kHasBf16) return {"neon_bf16", "neon"};
#endif
  return {"neon"};
}

#else

std::vector<std::string_view> processor_sets() { return {}; }

#endif

}  // namespace anyattn
