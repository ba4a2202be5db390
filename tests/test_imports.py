"""Imports run one way: driver -> methods, encoders, data -> ops -> back ends -> kernels -> reference."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Any other part of the package is a method.
MAY_IMPORT = {
    "driver": {"methods", "encoders", "data", "ops", "backends"},
    "methods": {"ops"},
    "encoders": {"ops"},
    "data": {"ops"},
    "ops": {"backends"},
    "backends": {"_kernels", "reference"},
    "_kernels": {"reference"},
    "reference": set(),
    "checks": set(),
}


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("fastproto", "_kernels", *parts[1:]) if parts[0] == "kernels" else parts).removesuffix(".__init__")


MODULES = {name_of(path): path for folder in ("fastproto", "kernels") for path in (ROOT / folder).rglob("*.py")}


def layer_of(module):
    part = module.split(".")[1]
    return "driver" if part == "__main__" else part if part in MAY_IMPORT else "methods"


def imports_of(nodes):
    """Yield the modules of ours that the statements name."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names if node.module in MODULES)


def test_each_layer_imports_only_those_below_it():
    upward = {
        f"{module} imports {other}"
        for module in MODULES.keys() - {"fastproto"}
        for other in set(imports_of(ast.walk(ast.parse(MODULES[module].read_bytes())))) - {"fastproto"}
        if layer_of(other) not in {layer_of(module), "checks", *MAY_IMPORT[layer_of(module)]}
        and not (module.startswith("fastproto.coseg") and layer_of(other) == "encoders")  # It is tied to its encoder.
    }
    assert not upward


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(ast.parse(path.read_bytes()).body)) for module, path in MODULES.items()}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("fastproto.ops") < order.index("fastproto.warm")


def test_a_method_runs_without_the_driver_the_readers_or_triton():
    program = """
import sys, torch, fastproto.warm
fastproto.warm.WARM(4, 2)(torch.randn(9, 4), torch.arange(9) % 2).sum().backward()
print(*sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=ROOT)
    loaded = set(result.stdout.split())
    assert "fastproto._C" in loaded
    assert not loaded & {f"fastproto.{part}" for part in ("driver", "data", "encoders", "_kernels")}
    assert not loaded & {"triton", "h5py", "laspy", "matplotlib", "pypcd4", "pyproj", "safetensors"}
