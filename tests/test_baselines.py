import pytest
import torch

from fastproto.baselines import FarthestPoints, ProtoNet
from fastproto.prototypes import unpack
from tests.episodes import assert_same_values_and_gradients, each_cloud, literal_farthest, random_episode


@pytest.mark.parametrize("pool_shots", [False, True])
@pytest.mark.parametrize(("count", "start"), [(5, 0), (5, 3), (5, 1000), (30, 0)])
def test_farthest_points_equal_the_literal_form(count, start, pool_shots):
    support, query = random_episode()
    sources = [(support.features, support.labels)] if pool_shots else list(each_cloud(support))
    sets = []
    for label in range(3):
        groups = [features[labels == label] for features, labels in sources if (labels == label).any()]
        sets.append(torch.cat([rows[literal_farthest(rows, count, start % len(rows))] for rows in groups]))
    method = FarthestPoints(count, start, pool_shots)
    torch.testing.assert_close(unpack(method.prototypes(support)), sets, atol=0, rtol=0)
    literal = torch.stack([-(query.features[:, None] - rows).norm(dim=2).amin(1) for rows in sets], 1)
    assert_same_values_and_gradients(method(support, query.features), literal, [support.features, query.features])


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_protonet_equals_the_literal_form(metric):
    support, query = random_episode(ways=3)
    means = torch.stack(
        [
            torch.stack([rows[labels == c].mean(0) for rows, labels in each_cloud(support) if c in labels]).mean(0)
            for c in range(4)
        ]
    )
    points = query.features[:, None]
    literal = (
        15 * torch.cosine_similarity(points, means, 2) if metric == "cosine" else -(points - means).square().sum(2)
    )
    method, inputs = ProtoNet(metric), [support.features, query.features]
    assert_same_values_and_gradients(method(support, query.features), literal, inputs)
    loss = torch.nn.functional.cross_entropy(literal, query.labels, ignore_index=-1)
    assert_same_values_and_gradients(method.episode_loss(support, query), loss, inputs)
