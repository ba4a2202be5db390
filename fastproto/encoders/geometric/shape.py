"""The shape and colour of each node's neighbourhood."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.encoders.geometric.grid import neighbourhoods

LINKS = 8  # nearest nodes that a node is linked to, itself among them


class Nodes(NamedTuple):
    """The occupied cells of one grid, each with the means of its points."""

    xyz: Tensor  # (nodes, 3)
    channels: Tensor  # (nodes, channels): colour, intensity and the like; there may be none

    def select(self, rows: Tensor) -> "Nodes":
        return Nodes(self.xyz[rows], self.channels[rows])


class Shapes(NamedTuple):
    features: Tensor  # (nodes, 7, or 8 + channels) float16; the first is the thickness over the length
    planes: Tensor  # (nodes, 6): the neighbourhood's centre and its normal
    near: Tensor  # (nodes, links) int32


def describe(nodes: Nodes, k: int, queries: Tensor | None = None, *, links: int = 0) -> Shapes:
    """Describe the k nodes nearest to each query, or to each node."""
    centres = nodes.xyz if queries is None else queries
    count, width, links = len(centres), nodes.channels.shape[1], min(links, len(nodes.xyz))
    features, planes = torch.empty(count, 7 + width + bool(width), dtype=torch.float16), torch.empty(count, 6)
    linked = torch.empty(count, links, dtype=torch.int32)
    axes, moments = nodes.xyz.T.contiguous(), torch.cat([nodes.channels, nodes.channels[:, :1].square()], dim=1)
    for rows, distances, near in neighbourhoods(nodes.xyz, k, queries):
        reach = distances[:, -1] + 1e-6
        order = near.T.flatten()
        offsets = torch.stack([axis.index_select(0, order) for axis in axes]).view(3, -1, len(near))
        offsets.sub_(centres[rows].T.contiguous()[:, None]).div_(reach)  # (3, k, rows)
        mean, above, below = offsets.mean(1), offsets[2].amax(0), offsets[2].amin(0)
        x, y, z = offsets.sub_(mean[:, None])
        covariance = [(a * b).mean(0) for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))]
        values, normal = principal_axes(*covariance)
        spreads = torch.stack([values[0], values[1], covariance[2]]).div_(values[2] + 1e-12).clamp_(0, 1).sqrt_()
        features[rows, :7] = torch.stack([*spreads, normal[2].abs(), above, below, mean[2]], dim=1)
        planes[rows, :3], planes[rows, 3:], linked[rows] = centres[rows] + (mean * reach).T, normal.T, near[:, :links]
        if width:
            # The channels' means, and the texture of the first; that of hue tells scans apart more than classes.
            means = functional.embedding_bag(near, moments, mode="mean")
            means[:, -1].sub_(means[:, 0].square()).clamp_min_(1e-5).sqrt_().sqrt_()
            features[rows, 7:] = means
    return Shapes(features, planes, linked)


def principal_axes(xx: Tensor, yy: Tensor, zz: Tensor, xy: Tensor, xz: Tensor, yz: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rising eigenvalues (3, n) of symmetric matrices, and the first's vector (3, n), in closed form.

    The vector is zero where it is not unique, as for points on a line.
    """
    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    spread = ((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6).sqrt_()
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    angle = (determinant / (2 * spread**3 + 1e-30)).clamp_(-1, 1).acos_() / 3
    values = mean + 2 * spread * (angle + torch.tensor([[2.0], [4.0], [0.0]]) * torch.pi / 3).cos_()
    # Each column of the adjugate of (matrix - least I) lies along the vector; the largest is the most accurate.
    a, b, c = xx - values[0], yy - values[0], zz - values[0]
    p, q, r = b * c - yz * yz, a * c - xz * xz, a * b - xy * xy
    pq, pr, qr = xz * yz - xy * c, xy * yz - xz * b, xy * xz - a * yz
    vector = torch.where(q > r, torch.stack([pq, q, qr]), torch.stack([pr, qr, r]))
    vector = torch.where(p > torch.maximum(q, r), torch.stack([p, pq, pr]), vector)
    length = vector.square().sum(0).sqrt_()
    return values, torch.where(length > 1e-3 * values[2].square(), vector / length, 0)


def differences(nodes: Nodes, shapes: Shapes, rows: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return for each link (rows, links) its length, its step off the plane, its turn (1 - |cos|) and its contrast."""
    near = shapes.near[rows].T.contiguous()

    def far(values: Tensor) -> Tensor:
        return values.index_select(0, near.flatten()).view(near.shape)

    length, step, cosine, contrast = torch.zeros(4, *near.shape)
    for axis, normal in zip(nodes.xyz.unbind(1), shapes.planes[:, 3:].unbind(1), strict=True):
        offset, own = far(axis).sub_(axis[rows]), normal[rows].contiguous()
        length.addcmul_(offset, offset)
        step.addcmul_(offset, own)
        cosine.addcmul_(far(normal), own)
    for channel in nodes.channels.unbind(1):
        contrast.add_(far(channel).sub_(channel[rows]).square_())
    return length.sqrt_().T, step.abs_().T, (1 - cosine.abs_()).T, contrast.sqrt_().T
