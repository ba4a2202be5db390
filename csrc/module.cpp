// fastproto._C: the kernels as functions of addresses and sizes, in a submodule for each instruction set that this
// CPU can run and one for CUDA. It does not link against torch.
#include <pybind11/pybind11.h>

#include <type_traits>

#include "cpu/parallel.h"

#define ISA baseline
#include "cpu/entries.h"
#undef ISA
#define ISA avx2
#include "cpu/entries.h"
#undef ISA
#define ISA avx512
#include "cpu/entries.h"
#undef ISA

#ifdef FASTPROTO_CUDA
#include "cuda/entries.h"
#endif

namespace py = pybind11;

namespace fastproto {

const char* source_digest();

namespace {

template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

template <class Result, class... Arguments>
void bind(py::module_& module, const char* name, Result (*kernel)(Arguments...)) {
  module.def(
      name, [kernel](FromPython<Arguments>... values) { return kernel((Arguments)values...); },
      py::call_guard<py::gil_scoped_release>());
}

#define FASTPROTO_BIND(name) bind(submodule, #name, &kernels::name);
#define FASTPROTO_SUBMODULE(space, ENTRIES)               \
  {                                                       \
    namespace kernels = space;                            \
    py::module_ submodule = module.def_submodule(#space); \
    ENTRIES(FASTPROTO_BIND)                               \
  }

void define(py::module_& module) {
  module.attr("source_digest") = source_digest();
  module.def("set_parallel_for", [](uintptr_t address) { parallel_for = reinterpret_cast<ParallelFor>(address); });
  FASTPROTO_SUBMODULE(baseline, FASTPROTO_CPU_ENTRIES)
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    FASTPROTO_SUBMODULE(avx2, FASTPROTO_CPU_ENTRIES)
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    FASTPROTO_SUBMODULE(avx512, FASTPROTO_CPU_ENTRIES)
  }
#endif
#ifdef FASTPROTO_CUDA
  FASTPROTO_SUBMODULE(cuda, FASTPROTO_CUDA_ENTRIES)
#endif
}

}  // namespace
}  // namespace fastproto

PYBIND11_MODULE(_C, module) { fastproto::define(module); }
