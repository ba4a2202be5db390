#!/usr/bin/env bash
# Runs the ops' random and safety tests on C++ kernels built with the address and undefined-behaviour sanitizers.
# It works in a copy of the checkout, in the active environment, and passes its arguments to pytest. Needs GCC on Linux.
set -euo pipefail
cd "$(dirname "$0")/../.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R csrc fastproto kernels tests pyproject.toml README.md setup.py "$copy"
cd "$copy"

sanitizers=-fsanitize=address,undefined,float-cast-overflow
# Checks as calls, not inline, compile sooner.
CXXFLAGS="-Og -g1 $sanitizers -fno-sanitize-recover=all --param=asan-instrumentation-with-call-threshold=0" \
    LDFLAGS=$sanitizers FASTPROTO_CUDA=0 python -m pip wheel --quiet --no-deps .

# Python itself is not instrumented, so the runtime is loaded before it, with the library whose exceptions it intercepts.
LD_PRELOAD="$(${CXX:-c++} -print-file-name=libasan.so) $(${CXX:-c++} -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
    python -m pytest --capture=sys --quiet tests/ops/test_properties.py tests/ops/test_safety.py "$@"
