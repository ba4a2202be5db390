import pytest
import torch

from fastproto import ops
from tests.numerics import assert_like_float64
from tests.stratified import batch, squares


def lowest_rows(xyz, offsets, k, radius):
    clouds = torch.bucketize(torch.arange(len(xyz)), offsets.to(xyz.device), right=True)
    inside = (squares(xyz, xyz) <= torch.tensor(radius) ** 2) & (clouds[:, None] == clouds)
    return torch.tensor([(row.nonzero()[:, 0].tolist() + [-1] * k)[:k] for row in inside])


@pytest.mark.parametrize(("k", "radius"), [(34, 0.1), (5, 0.2), (1, 9.0), (100, 0.3)])
def test_a_ball_holds_the_lowest_rows_of_its_own_cloud(device, k, radius):
    points, offsets = batch(150, 0, 1, 70, side=0.3)
    points[5, 0], points[7, 2], points[20:70] = torch.nan, torch.inf, points[90]
    found = ops.ball_query(points[:, :3], k, radius, offsets=offsets)
    assert torch.equal(found, lowest_rows(points[:, :3], offsets, k, radius))


@pytest.mark.parametrize("radius", [0.1, 0.5])
def test_crowded_balls_hold_the_lowest_rows(full_size, radius):
    points, offsets = batch(1500, side=0.4)
    assert torch.equal(ops.ball_query(points[:, :3], 34, radius), lowest_rows(points[:, :3], offsets, 34, radius))


def test_a_point_at_the_radius_is_inside(device):
    assert ops.ball_query(torch.tensor([[0, 0, 0], [0, 0.5, 0]]), 3, 0.5).tolist() == [[0, 1, -1]] * 2


@pytest.mark.parametrize(("dim", "kernels"), [(6, 15), (48, 15), (1, 1), (7, 19)])
def test_kernel_point_sums_equal_the_formula(device, dim, kernels):
    xyz, neighbours, centres = torch.rand(19, 3) / 5, torch.randint(-1, 19, (19, 6)), torch.randn(kernels, 3) / 20
    neighbours[3] = -1

    def literal(features):
        gaps = (xyz[neighbours].double() - xyz[:, None])[:, :, None] - centres
        influence = (1 - gaps.norm(dim=3) / 0.1).clamp_min(0) * (neighbours >= 0)[..., None]
        return torch.einsum("ijk,ijc->ick", influence, features[neighbours])

    assert_like_float64(
        lambda features: ops.kernel_point_sums(features, xyz, neighbours, centres, 0.1),
        torch.randn(19, dim),
        oracle=literal,
    )


def test_a_gradient_for_the_geometry_is_refused():
    xyz = torch.rand(4, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="xyz"):
        ops.kernel_point_sums(torch.rand(4, 2), xyz, torch.zeros(4, 1).long(), torch.zeros(1, 3), 1.0).sum().backward()
