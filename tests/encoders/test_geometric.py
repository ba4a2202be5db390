import numpy as np
import pytest
import torch

from fastproto.data.rooms import generate_room
from fastproto.encoders.geometric import GeometricEncoder, choose_cell
from fastproto.encoders.geometric.grid import Groups, connect
from fastproto.encoders.geometric.shape import principal_axes


def together(owner):
    return owner[:, None] == owner


def test_principal_axes_match_eigh():
    points = torch.randn(500, 12, 3) * torch.rand(500, 1, 3) @ torch.linalg.qr(torch.randn(500, 3, 3)).Q
    matrices = points.mT @ points / 12
    values, normals = principal_axes(*matrices[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]].T)
    expected, vectors = torch.linalg.eigh(matrices.double())
    assert ((values.T - expected).abs() < 1e-3 * expected[:, 2:]).all()
    clear = expected[:, 1] - expected[:, 0] > 0.02 * expected[:, 2]
    assert ((normals.T * vectors[:, :, 0]).sum(1).abs()[clear] > 0.999).all()


@pytest.mark.parametrize("share", [0, 0.1, 0.2, 1])
def test_connected_parts_match_the_transitive_closure(share):
    near, linked = torch.randint(200, (200, 4), dtype=torch.int32), torch.rand(200, 4) < share
    reached = torch.eye(200)
    reached[linked.nonzero()[:, 0], near[linked]] = 1
    for _ in range(9):
        reached = ((reached + reached.T) @ (reached + reached.T)).sign()
    assert torch.equal(together(connect(near, linked).owner), reached > 0)


@pytest.mark.parametrize("stray", [1, 1e12])
def test_points_share_a_group_exactly_when_they_share_a_cell(stray):
    points = torch.cat([torch.randn(300, 3), torch.full((1, 3), stray)])
    cells = (points / 0.5).floor()
    assert torch.equal(together(Groups.of_cells(points, 0.5).owner), (cells[:, None] == cells).all(2))


def test_cell_follows_the_unit_and_not_the_density():
    sparse, dense = (torch.tensor(generate_room(0, density)[:, :3]).float() for density in (700, 2800))
    assert choose_cell(dense) == pytest.approx(choose_cell(sparse), rel=0.11)
    assert choose_cell(1000 * sparse) == pytest.approx(1000 * choose_cell(sparse))


def test_features_inside_a_patch_are_those_of_the_whole_scan():
    room = torch.from_numpy(generate_room(0, 100).astype(np.float32))
    encoder = GeometricEncoder(room[:, :3], room[:, 3:6] / 255, 0.1)
    rows = (encoder.nodes.xyz[:, 0] < 30).nonzero()[:, 0]
    inside = encoder.nodes.xyz[rows, 0] < 24
    torch.testing.assert_close(encoder.patch(rows).features[inside], encoder.features(rows[inside]), atol=2e-3, rtol=0)
