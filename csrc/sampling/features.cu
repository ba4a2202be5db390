// Farthest point sampling in any dimension. Each pick is one launch over all clouds, on every multiprocessor.
//
// Eight lanes measure one point against the last pick. The next pick is an integer maximum over keys, which does not
// depend on the order of arrival. Reading the points from the L2 cache and the launches bound the speed.
#include <cmath>

#include "cuda/entries.h"
#include "sampling/clouds.cuh"

namespace fastproto::cuda {
namespace {

constexpr int kThreads = 256, kLanesPerRow = 8, kRowsPerBlock = kThreads / kLanesPerRow;
constexpr int kMostBlocks = 1024;

// The larger key is the farther point, and of equals the lower row. No key of a point is zero.
using Key = unsigned long long;

__device__ Key pack(float distance, int row) { return Key(__float_as_int(distance)) << 32 | unsigned(~row); }

__device__ int pick_at(const Key* keys, int64_t step, int first) { return step ? ~int(keys[step]) : first; }

__global__ void __launch_bounds__(kThreads) advance(const float* __restrict__ points, float* nearest, Key* keys,
                                                    const Clouds clouds, int dim, int64_t slots, int start, int step) {
  __shared__ Key leaders[kRowsPerBlock];
  const int begin = clouds.offsets[blockIdx.y], end = clouds.offsets[blockIdx.y + 1];
  if (step >= clouds.counts[blockIdx.y] || begin + int(blockIdx.x) * kRowsPerBlock >= end) return;
  keys += blockIdx.y * slots;
  const int last = pick_at(keys, step - 1, begin + start);
  const int lane = threadIdx.x % kLanesPerRow, team = threadIdx.x / kLanesPerRow;
  const float* pick = points + int64_t{last} * dim;
  Key best = 0;
  for (int first = begin + blockIdx.x * kRowsPerBlock; first < end; first += gridDim.x * kRowsPerBlock) {
    const int row = first + team;
    const float* point = points + int64_t{min(row, end - 1)} * dim;
    float squared = 0;
#pragma unroll 8
    for (int channel = lane; channel < dim; channel += kLanesPerRow) {
      const float difference = point[channel] - pick[channel];
      squared += difference * difference;
    }
    for (int other = kLanesPerRow / 2; other; other /= 2) squared += __shfl_xor_sync(kAllLanes, squared, other);
    if (lane == 0 && row < end) {
      const float distance = row == last ? kTaken : fminf(step == 1 ? INFINITY : nearest[row], squared);
      nearest[row] = distance;
      if (distance != kTaken) best = max(best, pack(distance, row));
    }
  }
  if (lane == 0) leaders[team] = best;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (const Key leader : leaders) best = max(best, leader);
    atomicMax(keys + step, best);
  }
}

// Turns keys into rows, in place.
__global__ void finish(Key* keys, const Clouds clouds, int64_t slots, int start) {
  keys += blockIdx.x * slots;
  for (int64_t step = threadIdx.x; step < slots; step += blockDim.x) {
    keys[step] = step < clouds.counts[blockIdx.x] ? pick_at(keys, step, clouds.offsets[blockIdx.x] + start) : -1;
  }
}

}  // namespace

void sample_features(const float* points, float* nearest, int64_t* picks, const int64_t* offsets, const int64_t* counts,
                     int64_t clouds, int64_t dim, int64_t slots, int64_t start, int64_t device, void* stream) {
  check(cudaSetDevice(device));
  check(cudaMemsetAsync(picks, 0, clouds * slots * sizeof(Key), static_cast<cudaStream_t>(stream)));
  for (int64_t first = 0; first < clouds; first += Clouds::kMost) {
    const Clouds batch(offsets + first, counts + first, clouds - first);
    const dim3 blocks(std::min(ceil_div(batch.most_points, kRowsPerBlock), int{kMostBlocks}), batch.size);
    Key* keys = reinterpret_cast<Key*>(picks + first * slots);
    for (int step = 1; step < batch.most_picks; ++step) {
      launch(advance, blocks, kThreads, stream, points, nearest, keys, batch, dim, slots, start, step);
    }
    launch(finish, dim3(batch.size), kThreads, stream, keys, batch, slots, start);
  }
}

}  // namespace fastproto::cuda
