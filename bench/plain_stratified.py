"""The Stratified Transformer's fused ops as plain PyTorch over lists of pairs."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from fastproto import ops


def matches(queries, keys):
    """Return all (i, j) with queries[i] == keys[j]."""
    ordered, order = keys.sort()
    begins = torch.searchsorted(ordered, queries)
    counts = torch.searchsorted(ordered, queries, right=True) - begins
    i = torch.repeat_interleave(counts)
    return i, order[torch.arange(len(i), device=i.device) + (begins + counts - counts.cumsum(0))[i]]


def pair_list(xyz, cells, regions, sparse, window, bins):
    """Return each pair's query, key and three bins."""
    far_i, far_j = matches(regions, regions[sparse])
    far = torch.stack([far_i, sparse[far_j]])
    i, j = torch.cat([torch.stack(matches(cells, cells)), far[:, cells[far[0]] != cells[far[1]]]], 1)
    grain, step = xyz.new_tensor([1e5, 4 * window / bins])
    offsets = ((xyz[i] - xyz[j]) * grain).round() / grain
    return i, j, ((offsets + 2 * window - 1e-4) / step).long().clamp(0, bins - 1).T.contiguous()


def pair_attention(qkv, tables, i, j, bins):
    def position(table):
        x, y, z = (table[..., axis].contiguous().index_select(0, bins[axis]) for axis in range(3))
        return x + y + z

    q, k = (qkv[:, 0] * qkv.shape[3] ** -0.5).index_select(0, i), qkv[:, 1].index_select(0, j)
    logits = (q * (k + position(tables[0])) + k * position(tables[1])).sum(2)
    per_point = logits.new_zeros(len(qkv), logits.shape[1])
    peaks = per_point.scatter_reduce(0, i[:, None].expand_as(logits), logits.detach(), "amax", include_self=False)
    weights = (logits - peaks[i]).exp()
    values = weights[..., None] * (qkv[:, 2].index_select(0, j) + position(tables[2]))
    return torch.zeros_like(qkv[:, 0]).index_add(0, i, values) / per_point.index_add(0, i, weights)[..., None]


def kernel_point_sums(features, xyz, neighbours, kernel_points, reach):
    distances = torch.cdist((xyz[neighbours] - xyz[:, None]).flatten(0, 1), kernel_points).unflatten(
        0, neighbours.shape
    )
    return features[neighbours].mT @ ((1 - distances / reach).clamp_min(0) * (neighbours >= 0)[..., None])


@contextmanager
def per_pair():
    """Swap them in for one pass of the network. It keeps our sampling and searches, and blocks share their pairs."""
    lists = {}

    def window_attention(qkv, tables, xyz, cells, regions, sparse, window):
        if (key := (window, cells.data_ptr())) not in lists:
            lists[key] = pair_list(xyz, cells, regions, sparse, window, tables.shape[1])
        return pair_attention(qkv, tables, *lists[key])

    plain = {"window_attention": window_attention, "kernel_point_sums": kernel_point_sums}
    with patch.multiple(ops, **plain, neighbour_max=lambda features, neighbours: features[neighbours].amax(1)):
        yield
