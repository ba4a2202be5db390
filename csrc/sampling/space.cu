// Farthest point sampling in up to three dimensions. One block takes a cloud of any size through all its picks.
//
// Each thread keeps the box and the farthest point of one bucket of neighbouring points. A pick changes only the few
// buckets whose box is nearer to it than their farthest point is to the earlier picks, and a warp updates each of
// those. The latency of that update and of one barrier a pick bounds the speed.
#include <cmath>

#include "cuda/entries.h"
#include "sampling/clouds.cuh"

namespace fastproto::cuda {
namespace {

constexpr int kMostWarps = 16;
// A small cloud still gets several warps, so that the buckets of one pick are updated side by side.
constexpr int kPointsPerWarp = 256;
constexpr int kBatch = 2;

struct Candidate {
  float distance;  // squared, to the nearest pick
  int row;
  float x, y, z;
};

__device__ Candidate nobody() { return {kTaken, -1, 0, 0, 0}; }

// The reference's order of arithmetic. It never falls as a component grows, so it also bounds distances to a box.
__device__ float squared_norm(float x, float y, float z) {
  return __fadd_rn(__fadd_rn(__fmul_rn(x, x), __fmul_rn(y, y)), __fmul_rn(z, z));
}

__device__ float gap(float low, float high, float value) { return fmaxf(fmaxf(low - value, value - high), 0.0f); }

// Gives every lane the warp's farthest candidate, and of equals the lowest row. No distance is NaN.
__device__ Candidate warp_farthest(const Candidate& own) {
  const int bits = warp_max(__float_as_int(own.distance));
  const bool farthest = __float_as_int(own.distance) == bits;
  const int row = -warp_max(farthest ? -own.row : INT32_MIN);
  const int lane = __ffs(__ballot_sync(kAllLanes, farthest && own.row == row)) - 1;
  return {__int_as_float(bits), row, __shfl_sync(kAllLanes, own.x, lane), __shfl_sync(kAllLanes, own.y, lane),
          __shfl_sync(kAllLanes, own.z, lane)};
}

// A cloud in the given order: coordinates with the distance in w, and rows. Only one thread ever touches a place.
struct Buckets {
  float4* points;
  int* rows;
  int size, capacity;

  __device__ int begin(int bucket) const { return min(bucket * capacity, size); }

  // Called by a whole warp: lowers one bucket's distances by a pick and returns its farthest point.
  __device__ Candidate update(int bucket, const Candidate& pick) const {
    Candidate best = nobody();
    const int end = begin(bucket + 1);
    for (int first = begin(bucket) + threadIdx.x % kWarp; first < end; first += kBatch * kWarp) {
      // All loads come before any store, so that their latencies overlap.
      float4 point[kBatch];
      int row[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int place = first + i * kWarp < end ? first + i * kWarp : first;
        point[i] = points[place];
        row[i] = rows[place];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarp >= end) break;
        const auto [x, y, z, before] = point[i];
        const float distance =
            row[i] == pick.row ? kTaken : fminf(before, squared_norm(x - pick.x, y - pick.y, z - pick.z));
        if (distance < before) points[first + i * kWarp].w = distance;
        if (distance > best.distance || (distance == best.distance && row[i] < best.row)) {
          best = {distance, row[i], x, y, z};
        }
      }
    }
    return warp_farthest(best);
  }
};

__device__ Candidate read(const float* points, int row, int dim) {
  const float* point = points + int64_t{row} * dim;
  return {INFINITY, row, point[0], dim > 1 ? point[1] : 0.0f, dim > 2 ? point[2] : 0.0f};
}

// Called by a whole warp: copies one bucket and gives every lane its box. NaN coordinates do not count.
__device__ void fill(const Buckets& buckets, int bucket, const float* points, const int64_t* order, int dim,
                     float (&low)[3], float (&high)[3]) {
  for (int axis = 0; axis < 3; ++axis) low[axis] = INFINITY, high[axis] = -INFINITY;
  for (int place = buckets.begin(bucket) + threadIdx.x % kWarp; place < buckets.begin(bucket + 1); place += kWarp) {
    const Candidate point = read(points, order[place], dim);
    buckets.points[place] = make_float4(point.x, point.y, point.z, point.distance);
    buckets.rows[place] = point.row;
    const float values[3] = {point.x, point.y, point.z};
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = fminf(low[axis], values[axis]);
      high[axis] = fmaxf(high[axis], values[axis]);
    }
  }
  for (int axis = 0; axis < 3; ++axis) {
    for (int step = kWarp / 2; step; step /= 2) {
      low[axis] = fminf(low[axis], __shfl_xor_sync(kAllLanes, low[axis], step));
      high[axis] = fmaxf(high[axis], __shfl_xor_sync(kAllLanes, high[axis], step));
    }
  }
}

__global__ void __launch_bounds__(kMostWarps* kWarp)
    sample(const float* points, const int64_t* order, float4* sorted, int* rows, int64_t* picks, const Clouds clouds,
           int dim, int64_t slots, int start) {
  // Two sets, used in turn, so that a warp may write the next pick's while another still reads this one's.
  __shared__ Candidate leaders[2][kMostWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int begin = clouds.offsets[blockIdx.x], size = clouds.offsets[blockIdx.x + 1] - begin;
  const int count = clouds.counts[blockIdx.x];
  picks += blockIdx.x * slots;
  for (int64_t slot = count + threadIdx.x; slot < slots; slot += blockDim.x) picks[slot] = -1;
  if (count == 0) return;

  // Neighbouring buckets, which change together, belong to different warps.
  const Buckets buckets = {sorted + begin, rows + begin, size, ceil_div(size, blockDim.x * kWarp) * kWarp};
  float low[3] = {}, high[3] = {};
  Candidate pick = read(points, begin + start, dim), own = nobody();
  for (int owner = 0; owner < kWarp && buckets.begin(owner * warps + warp) < size; ++owner) {
    float lowest[3], highest[3];
    fill(buckets, owner * warps + warp, points, order + begin, dim, lowest, highest);
    const Candidate farthest = buckets.update(owner * warps + warp, pick);
    if (lane == owner) {
      own = farthest;
      for (int axis = 0; axis < 3; ++axis) low[axis] = lowest[axis], high[axis] = highest[axis];
    }
  }
  if (threadIdx.x == 0) picks[0] = pick.row;

  Candidate leader = warp_farthest(own);
  for (int step = 1; step < count; ++step) {
    if (lane == 0) leaders[step % 2][warp] = leader;
    __syncthreads();
    pick = warp_farthest(lane < warps ? leaders[step % 2][lane] : nobody());
    if (threadIdx.x == 0) picks[step] = pick.row;
    const float reach =
        squared_norm(gap(low[0], high[0], pick.x), gap(low[1], high[1], pick.y), gap(low[2], high[2], pick.z));
    unsigned changed = __ballot_sync(kAllLanes, reach < own.distance || own.row == pick.row);
    if (!changed) continue;
    for (; changed; changed &= changed - 1) {
      const int owner = __ffs(changed) - 1;
      const Candidate farthest = buckets.update(owner * warps + warp, pick);
      if (lane == owner) own = farthest;
    }
    leader = warp_farthest(own);
  }
}

}  // namespace

void sample_space(const float* points, const int64_t* order, float* workspace, int64_t* picks, const int64_t* offsets,
                  const int64_t* counts, int64_t clouds, int64_t dim, int64_t slots, int64_t start, int64_t device,
                  void* stream) {
  check(cudaSetDevice(device));
  float4* sorted = reinterpret_cast<float4*>(workspace);
  int* rows = reinterpret_cast<int*>(sorted + offsets[clouds]);
  for (int64_t first = 0; first < clouds; first += Clouds::kMost) {
    const Clouds batch(offsets + first, counts + first, clouds - first);
    const int warps = std::clamp(ceil_div(batch.most_points, kPointsPerWarp), 1, int{kMostWarps});
    launch(sample, dim3(batch.size), warps * kWarp, stream, points, order, sorted, rows, picks + first * slots, batch,
           dim, slots, start);
  }
}

}  // namespace fastproto::cuda
