import pytest
import torch

from fastproto.method import Clouds
from fastproto.warm_plus import WarmPlus, compress

CENTRES = 4 * torch.eye(16)[:5]


def clouds(kinds, targets, shift=0.0):
    """Each kind of point is a cluster. Kinds 1 to 3 are the base classes; those in `targets` are the ways."""
    kinds = torch.tensor(kinds).repeat_interleave(60)
    labels = sum(way * (kinds == target) for way, target in enumerate(targets, 1))
    features = CENTRES[kinds] + 0.3 * torch.randn(len(kinds), 16) + 1 + shift
    return Clouds(features, labels, torch.tensor([0, len(kinds)]), len(targets), kinds * (kinds < 4))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    method = WarmPlus(16, 8, base_classes=3)
    optimiser = torch.optim.AdamW(method.parameters(), 1e-4)
    for step in range(150):
        optimiser.zero_grad()
        method.episode_loss(*(clouds(range(5), [1 + step % 3]) for _ in range(2))).backward()
        optimiser.step()
    return method


@pytest.mark.parametrize("targets", [[4], [2], [4, 1]])
def test_new_and_base_classes_are_both_found(trained, targets):
    query = clouds(range(5), targets, shift=0.3)
    assert torch.equal(trained(clouds(range(5), targets), query.features).argmax(1), query.labels)


def test_a_base_class_that_the_support_never_shows_is_background(trained):
    query = clouds(range(5), [4])
    assert torch.equal(trained(clouds([0, 4], [4]), query.features).argmax(1), query.labels)


def test_a_way_that_the_query_lacks_is_not_made_up(trained):
    assert not trained(clouds(range(5), [4]), clouds(range(4), [4]).features).argmax(1).any()


@pytest.mark.parametrize(("kinds", "targets", "absent"), [([0, 4], [3, 4], 1), ([3, 4], [3, 4], 0)])
def test_a_class_without_support_is_never_predicted(trained, kinds, targets, absent):
    query = clouds(kinds, targets)
    logits = trained(clouds(kinds, targets), query.features)
    assert (logits[:, absent] == -torch.inf).all()
    assert torch.equal(logits.argmax(1), query.labels)


def test_training_without_base_labels_is_refused(trained):
    support = clouds([0, 1], [1])._replace(base_labels=None)
    with pytest.raises(ValueError, match="base_labels"):
        trained.episode_loss(support, support)


def test_compression_is_the_signed_root_with_a_finite_gradient():
    features = torch.tensor([-9.0, 0, 4], requires_grad=True)
    torch.testing.assert_close(compress(features), torch.tensor([-3.0, 0, 2]))
    assert torch.autograd.grad(compress(features).sum(), features)[0].isfinite().all()
