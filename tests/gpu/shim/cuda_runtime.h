// The part of CUDA that csrc uses, on the CPU. Each CUDA thread is a fiber that runs until it has to wait.
//
// ThreadSanitizer sees the fibers as threads that only __syncthreads orders. Warp collectives order nothing, as on a
// GPU. Blocks run one after another; blocks and threads run in reverse on every other launch.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN(call) call
#else
#define TSAN(call)
#endif

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(threads)
// For the scheduler's own state, which all fibers touch.
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline))

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline dim3 blockIdx, blockDim, gridDim;

namespace shim {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16;

struct Fiber {
  ucontext_t context;
  void *stack, *sanitizer;
  bool finished;
  int exchanges;
};

struct Barrier {
  int arrived, round;
  char order[2];
};

inline Fiber fibers[kMostThreads + 1];
inline Barrier block_barrier, warp_barriers[kMostThreads / 32];
inline uint32_t mail[2][kMostThreads];
inline int current = kMostThreads, threads, direction = 1, running, stalled;
inline const std::function<void()>* body;
inline char block_start, block_end;

UNWATCHED inline void switch_to(int next) {
  Fiber& from = fibers[current];
  current = next;
  TSAN(__tsan_switch_to_fiber(fibers[next].sanitizer, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &fibers[next].context);
}

// Passes to the next unfinished one of `size` fibers, or failing that of the block.
UNWATCHED inline void pass(int size) {
  if (++stalled > 4 * threads) std::fputs("threads wait at a barrier that others never reach\n", stderr), std::abort();
  int next = current;
  do next = current / size * size + (next + size + direction) % size;
  while (fibers[next].finished && next != current);
  if (next != current) switch_to(next);
}

UNWATCHED inline void wait(Barrier& barrier, int size, bool orders_memory) {
  const int round = barrier.round;
  stalled = 0;
  if (orders_memory) TSAN(__tsan_release(&barrier.order[round % 2]));
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) pass(size);
  if (orders_memory) TSAN(__tsan_acquire(&barrier.order[round % 2]));
}

// Gives every lane the word of each.
UNWATCHED inline void exchange(unsigned mask, uint32_t word, uint32_t (&words)[32]) {
  if (mask != 0xffffffffu) std::abort();
  uint32_t* box = mail[fibers[current].exchanges++ % 2];
  box[current] = word;
  wait(warp_barriers[current / 32], 32, false);
  for (int lane = 0; lane < 32; ++lane) words[lane] = static_cast<volatile uint32_t*>(box)[current / 32 * 32 + lane];
}

UNWATCHED inline dim3 thread_index() { return {unsigned(current), 0}; }

UNWATCHED inline void serve() {
  for (;;) {
    TSAN(__tsan_acquire(&block_start));
    (*body)();
    TSAN(__tsan_release(&block_end));
    fibers[current].finished = true;
    stalled = 0;
    if (--running) {
      pass(threads);
    } else {
      switch_to(kMostThreads);
    }
  }
}

UNWATCHED inline void run_block(const std::function<void()>& kernel) {
  body = &kernel;
  running = threads = blockDim.x;
  TSAN(fibers[kMostThreads].sanitizer = __tsan_get_current_fiber());
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    fiber.finished = false;
    fiber.exchanges = 0;
    if (fiber.stack) continue;
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack = std::malloc(kStackBytes);
    fiber.context.uc_stack.ss_size = kStackBytes;
    makecontext(&fiber.context, serve, 0);
    // AddressSanitizer would forget all about a stack of known size at every switch to it.
    fiber.context.uc_stack.ss_size = 0;
    TSAN(fiber.sanitizer = __tsan_create_fiber(0));
  }
  TSAN(__tsan_release(&block_start));
  switch_to(direction > 0 ? 0 : threads - 1);
  TSAN(__tsan_acquire(&block_end));
}

template <typename To, typename From>
To bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

}  // namespace shim

#define threadIdx shim::thread_index()

using std::max;
using std::min;

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int __float_as_int(float value) { return shim::bits<int>(value); }
inline float __int_as_float(int value) { return shim::bits<float>(value); }
// These need -ffp-contract=off.
inline float __fadd_rn(float left, float right) { return left + right; }
inline float __fmul_rn(float left, float right) { return left * right; }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline void __syncthreads() { shim::wait(shim::block_barrier, blockDim.x, true); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint32_t words[32];
  shim::exchange(mask, shim::bits<uint32_t>(value), words);
  return shim::bits<T>(words[lane]);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  uint32_t words[32], votes = 0;
  shim::exchange(mask, vote, words);
  for (int lane = 0; lane < 32; ++lane) votes |= words[lane] << lane;
  return votes;
}

inline int __reduce_max_sync(unsigned mask, int value) {
  uint32_t words[32];
  shim::exchange(mask, value, words);
  for (const uint32_t word : words) value = std::max(value, int(word));
  return value;
}

inline void atomicMax(unsigned long long* place, unsigned long long value) {
  if (__atomic_load_n(place, __ATOMIC_RELAXED) < value) __atomic_store_n(place, value, __ATOMIC_RELAXED);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* place, int value, size_t bytes, cudaStream_t) {
  std::memset(place, value, bytes);
  return cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const unsigned blocks = gridDim.x * gridDim.y;
  if (!blocks || gridDim.y > 65535 || !blockDim.x || blockDim.x > shim::kMostThreads) {
    return cudaErrorInvalidConfiguration;
  }
  shim::direction = -shim::direction;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    const unsigned block = shim::direction > 0 ? turn : blocks - 1 - turn;
    blockIdx = dim3(block % gridDim.x, block / gridDim.x);
    shim::run_block([&] { kernel(arguments...); });
  }
  return cudaSuccess;
}
