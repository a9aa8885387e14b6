// Builds kernels.cu for the CPU. Blocks run one after another, and their threads as fibers that
// take turns from one barrier to the next.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__ static
#define __shared__ static

static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

static void __syncthreads();
static unsigned __reduce_max_sync(unsigned lanes, unsigned value);
template <typename Real>
static Real __shfl_xor_sync(unsigned lanes, Real value, int gap);

template <typename To, typename From>
static To bits_as(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static int __float2int_rn(float x) { return lrintf(x); }

// By arithmetic, since only new compilers have _Float16.
static float float16_value(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexpf(fraction + 1024, exponent - 25)
                                    : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}

static unsigned short float16_bits(float x) {
  const unsigned sign = __float_as_uint(x) >> 16 & 0x8000;
  if (!(fabsf(x) < 65520)) return sign | (x == x ? 0x7C00 : 0x7E00);
  const int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(x), 10 - exponent)));
}

#include "../cpp/kernels.cu"

namespace {

enum class State { kReady, kAtBlockBarrier, kAtWarpBarrier, kDone };

// ucontext only starts a fiber. After that, jumps switch fibers with no system call.
struct Fiber {
  jmp_buf place;
  State state;
  unsigned value;
  alignas(16) char stack[1 << 15];
} fibers[kThreads];

jmp_buf scheduler;
void (*kernel)(const void*);
const void* job;

void wait(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void fiber_main() {
  while (true) {
    wait(State::kDone);
    kernel(job);
  }
}

void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Fiber& fiber) {
  if (!_setjmp(scheduler)) _longjmp(fiber.place, 1);
}

bool all_are(State state, int first, int count) {
  for (int i = first; i < first + count; ++i) {
    if (fibers[i].state != state) return false;
  }
  return true;
}

// If all of these threads wait at one barrier, lets them go on with the largest of their values.
bool release(State barrier, int first, int count) {
  if (!all_are(barrier, first, count)) return false;
  unsigned most = 0;
  for (int i = first; i < first + count; ++i)
    most = fibers[i].value > most ? fibers[i].value : most;
  for (int i = first; i < first + count; ++i)
    fibers[i].state = State::kReady, fibers[i].value = most;
  return true;
}

// Odd blocks take their threads backward, since a missing barrier may show in only one order.
bool run_block() {
  for (Fiber& fiber : fibers) fiber.state = State::kReady;
  for (bool released = true; released;) {
    for (int i = 0; i < kThreads; ++i) {
      threadIdx.x = blockIdx.x % 2 ? kThreads - 1 - i : i;
      if (fibers[threadIdx.x].state == State::kReady) resume(fibers[threadIdx.x]);
    }
    released = release(State::kAtBlockBarrier, 0, kThreads);
    for (int i = 0; i < kThreads; i += kWarp) released |= release(State::kAtWarpBarrier, i, kWarp);
  }
  return all_are(State::kDone, 0, kThreads);
}

// Gives null, or what was wrong.
template <typename Job, void kKernel(Job)>
const char* launch(int blocks, int threads, const Word* words, int count) {
  if (threads != kThreads) return "its blocks are of another size";
  if (count * sizeof(Word) != sizeof(Job)) return "its struct is of another size";
  kernel = [](const void* words) { kKernel(*static_cast<const Job*>(words)); };
  job = words, gridDim.x = blocks;
  for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
    if (fibers[threadIdx.x].state != State::kDone) start(fibers[threadIdx.x]);
  }
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    if (!run_block()) return "only some threads reached a barrier";
  }
  return nullptr;
}

}  // namespace

static void __syncthreads() { wait(State::kAtBlockBarrier); }

static unsigned __reduce_max_sync(unsigned, unsigned value) {
  fibers[threadIdx.x].value = value;
  wait(State::kAtWarpBarrier);
  return fibers[threadIdx.x].value;
}

template <typename Real>
static Real __shfl_xor_sync(unsigned, Real value, int gap) {
  static Real offered[kThreads];
  offered[threadIdx.x] = value;
  wait(State::kAtWarpBarrier);
  value = offered[threadIdx.x ^ gap];
  wait(State::kAtWarpBarrier);
  return value;
}

#define LAUNCHER(name, Job)                                                                     \
  extern "C" const char* launch_##name(int blocks, int threads, const Word* words, int count) { \
    return launch<Job, name>(blocks, threads, words, count);                                    \
  }

LAUNCHER(reshape_2, Reshape)
LAUNCHER(reshape_4, Reshape)
LAUNCHER(reshape_8, Reshape)
LAUNCHER(write_cache, Write)
LAUNCHER(norm_float16, Norm)
LAUNCHER(norm_bfloat16, Norm)
LAUNCHER(norm_float32, Norm)
LAUNCHER(norm_float64, Norm)
