#include "cuda/entries.h"
#include "cuda/runtime.cuh"

namespace fastproto::cuda {
namespace {

__global__ void probe() {}

}  // namespace

void check_device(int64_t device) {
  check(cudaSetDevice(device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
}

}  // namespace fastproto::cuda
