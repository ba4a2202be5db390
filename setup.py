"""Builds fastproto._C with ninja. The extension does not link against torch, so the build does not need it.

CXX, CXXFLAGS, LDFLAGS    the C++ compiler and further flags
FASTPROTO_CUDA            0 or 1 to leave out or insist on the CUDA kernels; by default they are built if nvcc is found
CUDA_HOME                 where to look for nvcc before the PATH
TORCH_CUDA_ARCH_LIST      GPU architectures, such as "8.0;9.0"; PTX is always included for the newest
MAX_JOBS                  compilers at a time
"""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = Path("csrc")
# The oldest set comes first. Of a template that several objects hold, the linker keeps the first copy, and so one
# that every caller's CPU can run.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-mavx2 -mfma", "avx512": "-mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"}
CXX_FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -Wno-psabi"
ARCHITECTURES, OLDEST_ARCHITECTURE = "8.0;9.0", 80
WITHOUT_CUDA = "FASTPROTO_CUDA=0 builds without nvcc; on a GPU, farthest point sampling then runs in plain PyTorch."


def find_nvcc() -> str | None:
    wanted = os.environ.get("FASTPROTO_CUDA")
    if wanted not in (None, "", "0", "1"):
        raise SystemExit(f"FASTPROTO_CUDA must be 0 or 1, not {wanted!r}")
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")
    if wanted == "1" and not nvcc:
        raise SystemExit("FASTPROTO_CUDA is 1, but there is no nvcc in CUDA_HOME or on the PATH")
    return None if wanted == "0" else nvcc


def architecture_flags() -> str:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or ARCHITECTURES
    entries = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in re.split(r"[;,\s]+", listed.strip("; "))]
    if not all(entries):
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST must hold numbers such as {ARCHITECTURES!r}, not {listed!r}")
    named = [(int(entry[1] + entry[2]), entry[3]) for entry in entries if entry]
    # Containers often list old cards, which our kernels do not serve and a recent nvcc refuses.
    numbers = sorted({number for number, _ in named if number >= OLDEST_ARCHITECTURE}) or [OLDEST_ARCHITECTURE]
    with_ptx = {max(number, OLDEST_ARCHITECTURE) for number, ptx in named if ptx} | {numbers[-1]}
    codes = [(number, "sm") for number in numbers] + [(number, "compute") for number in sorted(with_ptx)]
    return " ".join(f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in codes)


def cuda_libraries(nvcc: str) -> str:
    """Return the flags that link the CUDA runtime statically. nvcc may be a wrapper, so it is asked for its folder."""
    asked = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    plan = asked.stderr
    if asked.returncode:
        raise SystemExit(f"{plan}{nvcc} does not run. {WITHOUT_CUDA}")
    top = re.findall(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)
    folders = [shlex.quote(f"-L{folder}/{name}") for folder in top for name in ("lib64", "lib")]
    return " ".join(
        [*folders, *re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.MULTILINE), "-lcudart_static -ldl -lrt -lpthread"]
    )


def write_plan(plan: ninja.Writer, folder: Path, target: Path) -> None:
    cxx, nvcc = os.environ.get("CXX") or "c++", find_nvcc()
    if not shutil.which(shlex.split(cxx)[0]):
        raise SystemExit(
            f"fastproto needs a C++17 compiler (GCC or Clang), but {cxx!r} was not found: install one or set CXX"
        )
    common = f"-I{CSRC} -MD -MF $out.d -c $in -o $out"
    plan.variable("builddir", str(folder))
    plan.rule(
        "cxx", f"{cxx} {CXX_FLAGS} $flags {os.environ.get('CXXFLAGS', '')} {common}", "$out", "$out.d", deps="gcc"
    )
    plan.rule("link", f"{cxx} -shared $in $flags {os.environ.get('LDFLAGS', '')} -o $out", "$out")

    def compiled(rule: str, source: Path, variant: str, flags: str) -> str:
        output = str(folder / variant / source.relative_to(CSRC)) + ".o"
        plan.build(output, rule, str(source), variables={"flags": ninja.escape(flags)})
        return output

    digest = runpy.run_path("fastproto/backends/sources.py")["source_digest"](CSRC)
    includes = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    binding = shlex.join(["-O1", *includes, *(["-DFASTPROTO_CUDA"] if nvcc else [])])
    objects = [
        compiled("cxx", CSRC / "module.cpp", "binding", binding),
        compiled("cxx", CSRC / "digest.cpp", "binding", shlex.quote(f'-DFASTPROTO_SOURCE_DIGEST="{digest}"')),
    ]
    for name, flags in INSTRUCTION_SETS.items():
        objects += [compiled("cxx", source, name, f"-DISA={name} {flags}") for source in sorted(CSRC.glob("*/*.cpp"))]
    libraries = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
    if nvcc:
        command = f"{shlex.quote(nvcc)} -std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden $flags {common}"
        plan.rule("nvcc", command, "$out", "$out.d", deps="gcc")
        objects += [compiled("nvcc", source, "cuda", architecture_flags()) for source in sorted(CSRC.glob("*/*.cu"))]
        libraries += cuda_libraries(nvcc)
    plan.build(str(target), "link", objects, variables={"flags": ninja.escape(libraries)})


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, name = Path(self.build_temp), self.get_ext_filename(extension.name)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            write_plan(ninja.Writer(file), folder, folder / "extension.so")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        if subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-f", folder / "build.ninja", *jobs]).returncode:
            advice = f" If it comes from nvcc or from linking CUDA: {WITHOUT_CUDA}" if find_nvcc() else ""
            raise SystemExit(f"fastproto's kernels did not build; the error is above.{advice}")
        # In the checkout's root the source folder shadows the installed package, so it gets the binary too.
        for target in (Path(self.get_ext_fullpath(extension.name)), ROOT / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # A running process may have the old file mapped.
            shutil.copy(folder / "extension.so", target)


setup(
    packages=[*find_packages(include=["fastproto*"], exclude=["fastproto._kernels"]), "fastproto._kernels"],
    package_dir={"fastproto": "fastproto", "fastproto._kernels": "kernels"},
    package_data={"fastproto": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("fastproto._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
)
