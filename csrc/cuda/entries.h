// The CUDA host functions that Python calls. Each throws std::runtime_error on a CUDA error, and none waits for
// the device. `offsets` and `counts` are on the host, every other array on `device`.
#pragma once

#include <cstdint>

namespace fastproto::cuda {

// Throws unless this binary's kernels can be loaded on the device.
void check_device(int64_t device);

// For dim <= 3. `order` permutes each cloud's rows, best so that near points are adjacent; the picks do not depend
// on it. `workspace` holds five 4-byte words for each point and is aligned to 16 bytes.
void sample_space(const float* points, const int64_t* order, float* workspace, int64_t* picks, const int64_t* offsets,
                  const int64_t* counts, int64_t clouds, int64_t dim, int64_t slots, int64_t start, int64_t device,
                  void* stream);

// For any dim. `nearest` is workspace of one float for each point.
void sample_features(const float* points, float* nearest, int64_t* picks, const int64_t* offsets, const int64_t* counts,
                     int64_t clouds, int64_t dim, int64_t slots, int64_t start, int64_t device, void* stream);

}  // namespace fastproto::cuda

#define FASTPROTO_CUDA_ENTRIES(X) X(check_device) X(sample_space) X(sample_features)
