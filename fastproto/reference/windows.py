"""Window attention with contextual relative positions, a slab of pairs at a time.

qkv is (points, 3, heads, channels), and tables is (heads, 3, bins, axes, channels).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_SLAB = 1 << 14


def window_attention(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return the attended values and the log-sum-exp of the logits; for a point without keys, zeros and -inf."""
    *windows, scale = rest
    attended, log_sums = qkv.new_zeros(qkv[:, 0].shape), qkv.new_full(qkv[:, 0, :, 0].shape, -torch.inf)
    for rows, keys, bins in _slabs(tables.shape[2], *windows):
        _, _, logits, (_, _, values) = _pairs(qkv, tables, rows, keys, bins, scale)
        attended[rows], log_sums[rows] = (logits.softmax(1) * values).sum(1), logits.logsumexp(1)[..., 0]
    return attended, log_sums


def window_attention_backward(qkv: Tensor, tables: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return the gradients of qkv and of the tables."""
    *windows, scale, log_sums, grad, baselines = rest
    grad_qkv, grad_tables = torch.zeros_like(qkv), torch.zeros_like(tables)
    for rows, keys, bins in _slabs(tables.shape[2], *windows):
        q, k, logits, (for_q, for_k, values) = _pairs(qkv, tables, rows, keys, bins, scale)
        weights = (logits - log_sums[rows, None, :, None]).exp()
        slopes = weights * ((grad[rows, None] * values).sum(3, keepdim=True) - baselines[rows, None, :, None])
        grad_values = weights * grad[rows, None]
        grad_qkv[rows, 0] = scale * (slopes * for_q).sum(1)
        grad_qkv[keys, 1] += (slopes * for_k).sum(0)
        grad_qkv[keys, 2] += grad_values.sum(0)
        terms = torch.stack([slopes * q, slopes * k, grad_values], 3).flatten(0, 1).movedim(0, 2)
        for axis in range(3):
            grad_tables[:, :, :, axis].index_add_(2, bins[..., axis].flatten(), terms)
    return grad_qkv, grad_tables


def _slabs(
    bins: int, xyz: Tensor, cells: Tensor, regions: Tensor, sparse: Tensor, window: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield queries, all of their keys, and the bins (queries, keys, axes), which are always found in float32."""
    is_sparse = torch.isin(torch.arange(len(xyz), device=xyz.device), sparse)
    xyz = xyz.float()
    # A divisor on the device keeps a division from becoming a product with the reciprocal.
    grain, step = xyz.new_tensor([1e5, 4 * window / bins])
    for cell, region in sorted(set(zip(cells.tolist(), regions.tolist(), strict=True))):
        near, around = cells == cell, regions == region
        keys = ((near & (cell >= 0)) | (around & is_sparse & ~near & (region >= 0))).nonzero()[:, 0]
        for rows in (near & around).nonzero()[:, 0].split(max(_SLAB // len(keys), 1)) if len(keys) else ():
            offsets = ((xyz[rows, None] - xyz[keys]) * grain).round() / grain
            yield rows, keys, ((offsets + 2 * window - 1e-4) / step).nan_to_num(0).clamp(0, bins - 1).long()


def _pairs(
    qkv: Tensor, tables: Tensor, rows: Tensor, keys: Tensor, bins: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Return q, k, the logits, and their slopes in q and k with the values, all as (queries, keys, heads, -1)."""
    q, k, v = scale * qkv[rows, None, 0], qkv[None, keys, 1], qkv[None, keys, 2]
    for_q, for_k, for_v = tables.permute(1, 2, 3, 0, 4)[:, bins, torch.arange(3, device=bins.device)].sum(3)
    return q, k, (q * (k + for_q) + k * for_k).sum(3, keepdim=True), (k + for_q, q + for_k, v + for_v)
