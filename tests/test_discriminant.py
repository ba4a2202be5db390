import pytest
import torch

from fastproto.discriminant import Discriminant, compress, leads
from fastproto.method import Clouds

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
    method = Discriminant(16, base_classes=3)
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


def test_a_channel_that_varies_within_the_classes_counts_for_little():
    def stretched(shift):
        labels = torch.arange(400) % 2
        features = 4 + 0.05 * torch.randn(400, 16)
        features[:, 0] += labels
        features[:, 1] += 2 * torch.rand(400) + shift * labels
        return Clouds(features, labels, torch.tensor([0, 400]), 1)

    method, query = Discriminant(16), stretched(0)
    method.output.weight.data.zero_()
    assert (method(stretched(1.5), query.features).argmax(1) == query.labels).float().mean() > 0.95


def test_one_point_a_class_is_enough(trained):
    query = clouds([0, 4], [4])
    support = Clouds(query.features[[0, -1]], query.labels[[0, -1]], torch.tensor([0, 2]), 1)
    assert torch.equal(trained(support, query.features).argmax(1), query.labels)


def test_leads_run_from_one_mean_to_the_other():
    means, inverse_root = torch.randn(3, 4), torch.diag(torch.rand(4) + 0.5)
    points = torch.stack([means[0], means[[0, 2]].mean(0), means[2]])
    found = leads(points, means, inverse_root, torch.tensor([True, False, True]))
    torch.testing.assert_close(found[:, [0, 2]], torch.tensor([[0.5, -0.5], [0, 0], [-0.5, 0.5]]))
