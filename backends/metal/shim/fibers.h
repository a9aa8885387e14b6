// Switches between stacks. `swapcontext` would make a system call at each of millions of switches.
#pragma once

// Saves the registers that a call preserves, leaves the stack pointer in `*from`, and goes on
// from where the stack `to` was left.
extern "C" void switch_stacks(void** from, void* to) asm("anyattn_switch_stacks");

#if defined(__x86_64__)
asm(R"(
  .text
anyattn_switch_stacks:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
)");
constexpr int kFrameWords = 8, kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .text
  .p2align 2
anyattn_switch_stacks:
  .irp r, d8, d9, d10, d11, d12, d13, d14, d15, x19, x20, x21, x22, x23, x24, x25, x26, x27, x28
  str \r, [sp, #-16]!
  .endr
  stp x29, x30, [sp, #-16]!
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x29, x30, [sp], #16
  .irp r, x28, x27, x26, x25, x24, x23, x22, x21, x20, x19, d15, d14, d13, d12, d11, d10, d9, d8
  ldr \r, [sp], #16
  .endr
  ret
)");
constexpr int kFrameWords = 38, kReturnWord = 1;
#else
#error "metal-emulated runs on x86-64 and arm64"
#endif

// A stack that, once switched to, calls `entry`, which must never return.
inline void* fresh_stack(char* top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = nullptr;
  frame[kReturnWord] = reinterpret_cast<void*>(entry);
  return frame;
}
