// The address of each host function under a plain name, for ctypes.
#include "cuda/entries.h"

#define EXPORT(name) auto* name = &fastproto::cuda::name;
extern "C" {
FASTPROTO_CUDA_ENTRIES(EXPORT)
}
