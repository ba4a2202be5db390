import math

import pytest
import torch

from fastproto import measures
from fastproto.warm import WARM


def test_entropy_and_diversity_span_zero_to_one():
    uniform, peaked = torch.full((4, 8), 1 / 8), torch.eye(4, 8)
    assert (measures.attention_entropy(uniform), measures.attention_diversity(uniform)) == pytest.approx((1, 0))
    assert (measures.attention_entropy(peaked), measures.attention_diversity(peaked)) == pytest.approx((0, 1))
    assert measures.attention_entropy(torch.ones(3, 1)) == measures.attention_diversity(peaked[:1]) == 0


def test_diversity_is_one_minus_the_mean_cosine_of_different_tokens():
    maps = torch.rand(7, 20, generator=torch.Generator().manual_seed(0))
    cosines = torch.cosine_similarity(maps[:, None], maps, dim=2)
    assert measures.attention_diversity(maps) == pytest.approx(1 - (cosines.sum().item() - 7) / 42, rel=1e-5)


def test_the_maps_are_those_that_warm_attends_with():
    torch.manual_seed(0)
    warm, features = WARM(6, 5, alignment="centre", restore=False).double(), torch.randn(30, 6).double()
    maps = measures.attention_maps(*warm.queries_and_keys(features))
    expected = warm.tokens[1] + warm.value(maps @ (features - features.mean(0)))
    torch.testing.assert_close(warm(features, torch.ones(30, dtype=torch.int64))[1], expected)


def test_query_key_distance_averages_all_pairs():
    assert measures.query_key_distance(torch.zeros(1, 2), torch.tensor([[3.0, 4], [0, 1]])) == 3


def test_dispersion_tells_classes_and_instances_apart():
    instances = [torch.tensor([[centre - 1.0], [centre + 1]]) for centre in (0, 4, 10)]
    assert measures.dispersion(instances, [3, 3, 8]) == (4, 8, 1)
    assert math.isnan(measures.dispersion(instances, [3, 3, 3]).other_class)
    with pytest.raises(ValueError, match="instances"):
        measures.dispersion(instances, [3])


def test_errors_are_counted_by_kind_without_ignored_points():
    predicted, truth = torch.tensor([1, 2, 1, 0, 0, 2, 1, 0]), torch.tensor([0, 0, 0, 1, 2, 1, -1, 0])
    assert measures.error_kinds(predicted, truth) == (3, 2, 1)
