import pytest
import torch

from bench import plain
from fastproto import ops
from tests.numerics import anisotropic, assert_like_float64, error, with_gradients

pytestmark = pytest.mark.usefixtures("device")


def covariance_of(points, dim):
    return anisotropic(points, dim).T.cov().view(1, dim, dim)


@pytest.mark.parametrize("dim", [1, 2, 3, 17, 40])
@pytest.mark.parametrize("ridge", [1e-2, 1e-4])
def test_values_and_gradients_match_float64(dim, ridge):
    matrices = torch.stack([torch.randn(3 * dim, dim).T.cov().view(dim, dim) for _ in range(2)])
    assert_like_float64(lambda batch: ops.matrix_roots(batch, ridge=ridge), matrices)
    for actual, expected in zip(
        ops.matrix_roots(matrices, ridge=ridge), plain.matrix_roots(matrices.double(), ridge), strict=True
    ):
        assert error(actual, expected) < 1e-5


def test_the_gradient_is_right_at_repeated_eigenvalues():
    identity = torch.eye(2, requires_grad=True)
    ops.matrix_roots(identity, ridge=0).inverse_root.sum().backward()
    torch.testing.assert_close(identity.grad, torch.full((2, 2), -0.5))


def test_a_singular_covariance_has_accurate_roots_and_finite_gradients():
    constant_channel = anisotropic(20, 48).index_fill(1, torch.tensor([3]), 7.0).T.cov()[None]
    matrices = torch.cat([covariance_of(2, 48), covariance_of(12, 48), constant_channel])
    root, inverse_root, gradient = with_gradients(ops.matrix_roots, matrices)
    expected = ops.matrix_roots(matrices.double())
    assert error(root, expected.root) < 1e-4
    assert error(inverse_root, expected.inverse_root) < 2e-3
    assert gradient.isfinite().all()


def test_each_matrix_is_scaled_by_itself():
    matrices = torch.tensor([1, 1e-6]).diag() * torch.tensor([1e-30, 1e-10, 1, 1e10, 1e30])[:, None, None]
    roots = ops.matrix_roots(matrices)
    for actual, expected in zip(roots, plain.matrix_roots(matrices.double()), strict=True):
        assert error(actual, expected) < 1e-5
    assert ops.root_residual(*roots).max() < 1e-5
    assert ops.root_residual(roots.root, roots.root).min() > 0.5


def test_a_zero_matrix_has_zero_roots_and_a_zero_gradient():
    results = with_gradients(ops.matrix_roots, torch.zeros(1, 5, 5))
    assert not any(part.any() for part in results)
    assert ops.root_residual(*results[:2]) == 0


def test_a_bad_matrix_gives_nan_and_spares_the_batch():
    matrices = torch.eye(3).repeat(5, 1, 1)
    matrices[1, 0, 1], matrices[2, 2, 2], matrices[3, 0, 0], matrices[4] = torch.nan, torch.inf, -0.5, -matrices[4]
    for part in ops.matrix_roots(matrices, ridge=1e-2):
        torch.testing.assert_close(part[0], torch.eye(3), rtol=0, atol=0.006)
        assert part[1:].isnan().all()


def test_leading_axes_are_a_batch():
    matrices = torch.cat([covariance_of(9, 4) for _ in range(6)])
    root = ops.matrix_roots(matrices).root
    assert torch.equal(ops.matrix_roots(matrices.view(2, 3, 4, 4)).root.flatten(0, 1), root)
    assert torch.equal(ops.matrix_roots(matrices[4]).root, root[4])


@pytest.mark.parametrize(("points", "dim"), [(50, 192), (110, 192), (2000, 192), (100, 65), (400, 321)])
def test_wide_roots_are_more_accurate_than_float32_eigh(full_size, points, dim):
    matrices = covariance_of(points, dim)
    results = zip(
        ops.matrix_roots(matrices), plain.matrix_roots(matrices), ops.matrix_roots(matrices.double()), strict=True
    )
    for actual, rival, expected in results:
        assert error(actual, expected) < min(error(rival, expected), 2e-3)


@pytest.mark.parametrize(("points", "dim"), [(50, 192), (2000, 192), (100, 65)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_gradient_of_ill_conditioned_roots_is_accurate(full_size, points, dim, scale):
    matrices = scale * covariance_of(points, dim)
    actual, expected = (with_gradients(ops.matrix_roots, batch)[2] for batch in (matrices, matrices.double()))
    assert error(actual, expected) < 2e-3
