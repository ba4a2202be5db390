import pytest
import torch

from fastproto import ops
from tests.numerics import assert_like_float64, with_gradients
from tests.stratified import corner, dense_attention


def numbered(places):
    return places.floor().unique(dim=0, return_inverse=True)[1]


def assert_like_dense(qkv, tables, xyz, cells, regions, sparse, window):
    near, around = cells[:, None] == cells, regions[:, None] == regions
    allowed = (near & (cells >= 0)) | (around & (regions >= 0) & ~near & torch.isin(torch.arange(len(xyz)), sparse))
    assert_like_float64(
        lambda *tensors: ops.window_attention(*tensors, xyz, cells, regions, sparse, window),
        qkv,
        tables,
        oracle=lambda *tensors: dense_attention(*tensors, xyz, allowed, window),
    )


def inputs(points, heads=2, dim=16, bins=64, window=0.16, shift=0.0):
    xyz = corner(points, side=0.3)[:, :3]
    qkv, tables = torch.randn(points, 3, heads, dim), torch.randn(3, bins, heads, dim, 3) / 3
    windows = numbered(xyz / window + shift), numbered(xyz / (2 * window) + shift)
    return qkv, tables, xyz, *windows, torch.randperm(points)[: points // 4 + 1], window


@pytest.mark.parametrize(
    "sizes",
    [
        {"points": 1},
        {"points": 20},
        {"points": 36, "shift": 0.5, "heads": 1, "dim": 5, "bins": 7},
        {"points": 8, "heads": 1, "bins": 100, "window": 0.1},
    ],
    ids=str,
)
def test_values_and_gradients_equal_the_dense_form(device, sizes):
    assert_like_dense(*inputs(**sizes))


@pytest.mark.parametrize("sizes", [{"points": 90}, {"points": 40, "heads": 7, "bins": 100, "window": 0.64}], ids=str)
def test_more_points_and_heads_equal_the_dense_form(full_size, sizes):
    assert_like_dense(*inputs(**sizes))


def test_windows_of_many_tiles_equal_the_dense_form(full_size):
    qkv, tables, xyz, _, regions, _, window = inputs(560, heads=4, bins=16, window=0.5)
    cells = (xyz[:, 0] > 0.15).long()
    assert_like_dense(qkv, tables, xyz, cells, regions, torch.arange(0, 560, 2).repeat(2), window)


def test_any_numbering_works_and_a_point_without_keys_gives_zeros(device):
    qkv, tables, xyz, *_ = inputs(30, heads=1)
    cells, regions, sparse = torch.randint(-1, 4, (30,)), torch.randint(-1, 2, (30,)), torch.randint(-1, 30, (14,))
    cells[0] = regions[0] = -1
    # The window is so small that most offsets lie beyond the tables.
    assert_like_dense(qkv, tables, xyz, cells, regions, sparse, 0.03)
    assert not ops.window_attention(qkv, tables, xyz, cells, regions, sparse, 0.03)[0].any()


def test_offsets_on_the_edge_of_a_bin_fall_as_in_float32(device):
    qkv, tables, _, cells, regions, sparse, _ = inputs(24, heads=1, window=10.0)
    xyz = torch.randint(30, (24, 3)) * 0.01 + torch.randint(2, (24, 3)) * 1e-4
    assert_like_dense(qkv, tables, xyz, cells, regions, sparse, 0.16)


def test_huge_logits_stay_finite(device):
    qkv, *rest = inputs(20, heads=1)
    results = with_gradients(lambda qkv, tables: ops.window_attention(qkv, tables, *rest[1:]), 100 * qkv, rest[0])
    assert all(part.isfinite().all() for part in results)


def test_a_nan_spreads_only_within_its_windows(device):
    qkv, tables, xyz, *_ = inputs(20)
    halves = torch.arange(20) % 2
    qkv[0, 1] = xyz[2] = torch.nan
    attended = ops.window_attention(qkv, tables, xyz, halves, halves, torch.arange(8), 0.16)
    assert attended[::2].isnan().all()
    assert attended[1::2].isfinite().all()
