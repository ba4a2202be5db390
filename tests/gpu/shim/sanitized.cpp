// Runs both samplers against a scalar loop, in arrays of exactly the promised sizes. With the argument "race" or
// "overrun" it runs a faulty kernel instead, to show that the sanitizer can see into one.
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda/entries.h"
#include "cuda/runtime.cuh"

namespace {

using Integers = std::vector<int64_t>;

Integers expected_picks(const std::vector<float>& points, const Integers& offsets, const Integers& counts, int dim,
                        int slots) {
  Integers picks(counts.size() * slots, -1);
  std::vector<float> nearest(offsets.back(), INFINITY);
  for (size_t cloud = 0; cloud < counts.size(); ++cloud) {
    int64_t pick = offsets[cloud];
    for (int step = 0; step < counts[cloud]; ++step) {
      picks[cloud * slots + step] = pick;
      for (int64_t row = offsets[cloud]; row < offsets[cloud + 1]; ++row) {
        float squared = 0;
        for (int axis = 0; axis < dim; ++axis) {
          squared += std::pow(points[row * dim + axis] - points[pick * dim + axis], 2);
        }
        nearest[row] = row == pick ? -1 : std::min(nearest[row], squared);
      }
      pick = std::max_element(&nearest[offsets[cloud]], nearest.data() + offsets[cloud + 1]) - nearest.data();
    }
  }
  return picks;
}

// Small integer coordinates make every distance exact, and tie points in different warps and blocks.
bool samples_rightly(const Integers& sizes, int dim, int slots) {
  std::mt19937 random(dim);
  Integers offsets(sizes.size() + 1), counts(sizes.size()), picks(sizes.size() * slots, 7);
  std::partial_sum(sizes.begin(), sizes.end(), offsets.begin() + 1);
  std::vector<float> points(offsets.back() * dim), workspace(offsets.back() * (dim <= 3 ? 5 : 1), NAN);
  for (float& value : points) value = random() % 9;
  Integers order(offsets.back());
  std::iota(order.begin(), order.end(), 0);
  for (size_t cloud = 0; cloud < sizes.size(); ++cloud) {
    counts[cloud] = std::min<int64_t>(sizes[cloud], slots);
    std::sort(order.begin() + offsets[cloud], order.begin() + offsets[cloud + 1],
              [&](int64_t left, int64_t right) { return points[left * dim] < points[right * dim]; });
  }
  if (dim <= 3) {
    fastproto::cuda::sample_space(points.data(), order.data(), workspace.data(), picks.data(), offsets.data(),
                                  counts.data(), sizes.size(), dim, slots, 0, 0, nullptr);
  } else {
    fastproto::cuda::sample_features(points.data(), workspace.data(), picks.data(), offsets.data(), counts.data(),
                                     sizes.size(), dim, slots, 0, 0, nullptr);
  }
  return picks == expected_picks(points, offsets, counts, dim, slots);
}

__global__ void rotate_without_a_barrier(int* values) {
  __shared__ int copy[64];
  copy[threadIdx.x] = values[threadIdx.x];
  values[threadIdx.x] = copy[(threadIdx.x + 32) % 64];
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) {
    std::vector<int> values(std::string(arguments[1]) == "overrun" ? 63 : 64);
    fastproto::cuda::launch(rotate_without_a_barrier, dim3(1), 64, nullptr, values.data());
    return 0;
  }
  const bool right = samples_rightly({601, 0, 1, 33}, 3, 7) && samples_rightly({40}, 1, 40) &&
                     samples_rightly({300}, 2, 4) && samples_rightly({70, 0, 1, 3}, 11, 5);
  return right ? 0 : (std::fputs("wrong picks\n", stderr), 1);
}
