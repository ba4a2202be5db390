"""The table of tile sizes, and the one place where Triton kernels are launched.

Integer arguments are typed, and only channel counts are specialised on (as a multiple of 16 or not). So each kernel
has a small, fixed set of binaries, and no count of points, classes or neighbours compiles a new one.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

# DEPTH is the step along a product's inner axis, and WIDTH the number of channels that one program writes.
# `maxnreg` is given where ptxas would spill rather than use the registers that it has.
TILES: dict[str, dict[str, int]] = {
    "count_out": {"KEYS": 2048, "num_warps": 8},
    "write_values": {"num_warps": 1},
    "morton_codes": {"ROWS": 256, "num_warps": 4},
    "bound_tiles": {"num_warps": 1},
    "sum_rows": {"ROWS": 64, "WIDTH": 64, "num_warps": 4},
    "sum_products": {"ROWS": 32, "WIDTH": 64, "num_warps": 4},
    "merge_products": {"WIDTH": 32, "num_warps": 4},
    "map_rows": {"ROWS": 64, "WIDTH": 64, "DEPTH": 16, "num_warps": 8},
    "start_roots": {"WIDTH": 32, "num_warps": 4},
    "make_factors": {"WIDTH": 32, "DEPTH": 32, "num_warps": 4, "maxnreg": 255},
    "apply_factors": {"WIDTH": 32, "DEPTH": 32, "num_warps": 4, "maxnreg": 255},
    "finish_roots": {"WIDTH": 32, "num_warps": 4},
    "attend": {"QUERIES": 32, "ROWS": 32, "WIDTH": 256, "DEPTH": 16, "num_warps": 8},
    "merge_attention": {"WIDTH": 64, "num_warps": 4},
    "attend_to_features": {"QUERIES": 32, "ROWS": 32, "WIDTH": 64, "DEPTH": 16, "num_warps": 8},
    "nearest_slots": {"ROWS": 64, "SLOTS": 128, "DEPTH": 16, "num_warps": 8},
    "nearest_both_ways": {"ROWS": 64, "SLOTS": 64, "DEPTH": 16, "num_warps": 8},
    "unpack_keys": {"KEYS": 1024, "num_warps": 4},
    "sum_for_queries": {"ROWS": 32, "WIDTH": 64, "num_warps": 4},
    "sum_for_points": {"PAIRS": 64, "WIDTH": 64, "num_warps": 4},
    "search_features": {"QUERIES": 8, "DEPTH": 16, "maxnreg": 255},
    "search_space": {"QUERIES": 8, "FAN": 32, "maxnreg": 255},
    "convolve_edges": {"ROWS": 32, "WIDTH": 64, "DEPTH": 32, "num_warps": 8},
    "differentiate_edges": {"ROWS": 32, "WIDTH": 64, "DEPTH": 16, "num_warps": 8, "maxnreg": 255},
    "multiply_graph": {"ROWS": 8, "UNROLL": 4, "num_warps": 8},
    "step_solver": {"ROWS": 8, "UNROLL": 4, "PROGRAMS": 1024, "num_warps": 8},
    "window_sums": {"ROWS": 32, "num_warps": 4},
    "window_gradients": {"ROWS": 32, "BINS": 64, "num_warps": 4, "maxnreg": 255},
    "fill_balls": {"ROWS": 16, "POINTS": 128, "num_warps": 8, "maxnreg": 255},
    "spread_to_kernels": {"ROWS": 8, "WIDTH": 8, "KERNELS": 16, "num_warps": 1},
    "collect_from_kernels": {"ROWS": 8, "WIDTH": 8, "KERNELS": 16, "num_warps": 1},
    "pool": {"ROWS": 32, "WIDTH": 64, "num_warps": 4},
    "unpool": {"ROWS": 32, "WIDTH": 64, "num_warps": 4},
}
# Both searches come in two sizes, by the number of neighbours that a query keeps in registers.
FEW_NEIGHBOURS, MANY_NEIGHBOURS = {"KEPT": 32, "num_warps": 2}, {"KEPT": 256, "num_warps": 8}
# Edges that end at a point are gathered through one more table, which takes registers.
INCOMING_EDGES = {"INCOMING": True, "ROWS": 16}
_CHANNEL_COUNTS = ("dim", "hidden", "outputs")
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


class Kernel:
    """Decorate a Triton kernel. Call it as `kernel(grid, *arguments, **variant)`; an empty grid launches nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        counts = [p.name for p in parameters if p.annotation is tl.int32 and p.name not in _CHANNEL_COUNTS]
        self.function = triton.jit(function, do_not_specialize=counts)
        self.name = function.__name__.removeprefix("_")
        # Unfused, an expression rounds alike wherever it is inlined, and as it does in the interpreter.
        self.tiles = {"num_stages": 2, "enable_fp_fusion": False} | TILES[self.name]

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **variant: int) -> None:
        if any(size > limit for size, limit in zip(grid, _LARGEST_GRID, strict=False)):
            raise ValueError(f"the input is too large for the GPU kernel {self.name}: it needs a grid of {grid}")
        if all(grid):
            self.function[grid](*arguments, **self.tiles | variant)

    def cover(self, axis: str, size: int) -> int:
        """Return how many tiles cover `size` along an axis."""
        return -(-size // self.tiles[axis])


def split_count(tiles: int, programs: int, *, target: int = 512, limit: int = 1 << 30) -> int:
    """Return among how many copies of `programs` to share `tiles`, so that about `target` programs run.

    It does not depend on the device, and so neither does the order of any sum.
    """
    return max(1, min(tiles, target // max(programs, 1), limit))
