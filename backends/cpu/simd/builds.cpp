// Asks the processor which builds it can run.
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

std::vector<const Build*> usable_builds() {
  const Cpuid basic(1), extended(7);
  if (!has(basic.c, bit_OSXSAVE | bit_FMA | bit_F16C) || !has(extended.b, bit_AVX2)) return {};
  const unsigned saved = saved_registers();
  if (!has(saved, 0x06)) return {};
  if (!has(saved, 0xe0) ||
      !has(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    return {&avx2::build};
  if (!has(extended.c, bit_AVX512VBMI) || extended.a < 1 || !has(Cpuid(7, 1).a, bit_AVX512BF16))
    return {&avx512::build, &avx2::build};
  if (Cpuid(0).b == signature_AMD_ebx) return {&avx512_bf16::build, &avx512::build, &avx2::build};
  // Intel's processors have the instruction, but multiply float32 faster.
  return {&avx512::build, &avx512_bf16::build, &avx2::build};
}

#elif defined(__aarch64__)

std::vector<const Build*> usable_builds() {
#if defined(__linux__)
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kHasBf16) return {&neon_bf16::build, &neon::build};
#endif
  return {&neon::build};
}

#else

std::vector<const Build*> usable_builds() { return {}; }

#endif

}  // namespace anyattn
