// What both farthest point samplers share. Rows fit 30 bits; addresses are 64-bit.
#pragma once

#include <algorithm>

#include "cuda/runtime.cuh"

namespace fastproto::cuda {

// The squared distance of a point already picked: below that of any duplicate of it.
constexpr float kTaken = -1.0f;

// The clouds of one launch. They travel by value, so nothing is copied to the device and a CUDA graph keeps them.
struct Clouds {
  static constexpr int kMost = 128;
  int offsets[kMost + 1], counts[kMost];
  int size, most_points, most_picks;

  Clouds(const int64_t* all_offsets, const int64_t* all_counts, int64_t remaining)
      : offsets(), counts(), size(std::min(remaining, int64_t{kMost})), most_points(0), most_picks(0) {
    std::copy_n(all_offsets, size + 1, offsets);
    std::copy_n(all_counts, size, counts);
    for (int cloud = 0; cloud < size; ++cloud) {
      most_points = std::max(most_points, offsets[cloud + 1] - offsets[cloud]);
      most_picks = std::max(most_picks, counts[cloud]);
    }
  }
};

}  // namespace fastproto::cuda
