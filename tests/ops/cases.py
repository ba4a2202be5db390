"""Seeded random calls of every op: sizes around the tiles, odd layouts, ties and values that are not finite."""

import os
import random

import torch

from fastproto import ops
from tests.ops.test_contract import Recorder

POINTS = (0, 1, 2, 3, 7, 16, 31, 33, 64, 65, 97, 130, 257, 600, 1100)
CHANNELS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 70)
NOT_FINITE = (torch.nan, torch.inf, -torch.inf)
HUGE = (2.0**65, -(2.0**100), 3e38, -3e38)
SEEDS = range(int(os.environ.get("FASTPROTO_TEST_SEEDS", 25)))


class Draw(random.Random):
    """Values lie on a coarse lattice, where distances are exact in float32 and ties abound."""

    def __init__(self, seed, special=()):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.special = special

    def floats(self, *shape):
        steps, centre = self.choice((1, 4, 16)), self.choice((0, 0, 2))
        return self.spoil(torch.randint(-steps, steps + 1, shape) / steps + centre)

    def spoil(self, values):
        if self.special and values.numel() and self.random() < 0.6:
            for _ in range(self.choice((1, 1, 3, 40))):
                values.view(-1)[self.randrange(values.numel())] = self.choice(self.special)
        return self.laid_out(values)

    def indices(self, limit, *shape):
        return self.laid_out(torch.randint(self.choice((-1, 0)) if limit else -1, limit, shape))

    def offsets(self, points, clouds):
        return [0, *sorted(self.choice((0, self.randint(0, points), points // 2)) for _ in range(clouds - 1)), points]

    def laid_out(self, values):
        """Return the same values, off the start of their storage, with gaps, or with the axes in reverse."""
        layout = self.randrange(5)
        if layout == 0:
            return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)
        if layout == 1:
            return torch.stack([values, values], -1)[..., 1]
        if layout == 2:
            reverse = list(range(values.ndim))[::-1]
            return values.permute(reverse).contiguous().permute(reverse)
        return values


def arguments_of(name, draw):
    """Return the positional and the keyword arguments of one call."""
    points, dim = draw.choice(POINTS), draw.choice(CHANNELS if draw.random() < 0.7 else CHANNELS[:3])
    classes, slots, k = draw.choice((0, 1, 2, 2, 5)), draw.choice((0, 1, 5, 7, 17, 250)), draw.choice((0, 1, 3, 9, 20))
    floats, indices, clouds = draw.floats, draw.indices, draw.choice((1, 1, 2, 5))
    offsets = draw.offsets(points, clouds)
    match name:
        case "farthest_point_sample":
            sizes = torch.tensor(offsets).diff().tolist()
            counts, start = (
                [min(size, draw.choice((0, 1, 9, 50))) for size in sizes],
                min(filter(None, sizes), default=1),
            )
            return (floats(points, dim), counts), {"offsets": offsets, "start": draw.randrange(start)}
        case "knn":
            rest, queries = {"offsets": offsets}, draw.choice(POINTS[:-2])
            if draw.random() < 0.5:
                rest |= {"queries": floats(queries, dim), "query_offsets": draw.offsets(queries, clouds)}
            return (floats(points, dim), draw.choice((k, k, 70, 700 if points < 300 else 1))), rest
        case "ball_query":
            return (floats(points, 3), draw.choice((k, 200)), draw.choice((0.01, 0.5, 1.0, 9.0))), {"offsets": offsets}
        case "min_distance":
            return (floats(points, dim), floats(classes, slots, dim)), {}
        case "two_way_distance":
            return (floats(points, dim), indices(classes, points), floats(classes, slots, dim)), {}
        case "class_moments":
            return (floats(points, dim), indices(classes, points), classes), {}
        case "matrix_roots":
            factors = torch.randn(classes, dim, draw.choice((0, 1, dim, 2 * dim)))
            return (draw.spoil(factors @ factors.mT),), {"ridge": 0.1}
        case "whitened_attention":
            tensors = floats(classes, slots, dim), floats(points, dim), indices(classes, points), floats(classes, dim)
            return (*tensors, floats(classes, dim, dim)), {"scale": 1 / dim**2}
        case "edge_conv" | "edge_conv_statistics":
            terms = floats(points, dim), floats(points, dim)
            return (*terms, indices(points, points, k), floats(min(slots, 40), dim)), {"slope": draw.choice((0, 0.25))}
        case "propagate_labels":
            return (indices(points, points, k), floats(points, k).abs(), floats(points, classes)), {"alpha": 0.5}
        case "neighbour_max":
            return (floats(points, dim), indices(points, draw.choice(POINTS), k)), {}
        case "kernel_point_sums":
            geometry = floats(points, 3), indices(points, points, k), floats(min(slots, 33), 3)
            return (floats(points, dim), *geometry, draw.choice((0.7, 5.0))), {}
        case "window_attention":
            points, heads, dim = min(points, 150), draw.choice((0, 1, 2, 4)), min(dim, 16)
            groups = [indices(min(points, draw.choice((1, most))), points) for most in (6, 2)]
            tensors = floats(points, 3, heads, dim), floats(3, draw.choice((1, 7, 64, 1024)), heads, dim, 3)
            return (*tensors, floats(points, 3), *groups, indices(points, points // 3), 0.5), {}
    raise KeyError(name)


def registered_calls(name, draw):
    """Make one random call, with its backward, and return the registered ops that ran, each with its arguments."""
    arguments, keywords = arguments_of(name, draw)
    floating = [value for value in arguments if isinstance(value, torch.Tensor) and value.is_floating_point()]
    leaves = floating[: {"edge_conv": 0, "kernel_point_sums": 1, "window_attention": 2}.get(name)]
    for leaf in leaves:
        leaf.requires_grad_(draw.random() < 0.8)
    with Recorder() as recorder:
        results = getattr(ops, name)(*arguments, **keywords)
        if smooth := [part for part in (results if isinstance(results, tuple) else [results]) if part.requires_grad]:
            torch.autograd.backward(smooth, [draw.floats(*part.shape) for part in smooth])
    return [
        (op, [value.detach() if isinstance(value, torch.Tensor) else value for value in values])
        for op, values in recorder.calls
    ]
