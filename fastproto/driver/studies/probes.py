"""What a study measures beside the mIoU, on the same episodes."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from fastproto import measures
from fastproto.data.episodes import Episode
from fastproto.driver.evaluate import Evaluation
from fastproto.driver.metric import Tally
from fastproto.warm import WARM

MOST_INSTANCES = 1000  # whose features are held at once


def warm_of(result: Evaluation) -> WARM:
    return next(module for module in result.model.modules() if isinstance(module, WARM))


def foreground(result: Evaluation, episode: Episode) -> Tensor:
    """Return the features of the first way in its first support cloud."""
    support = result.model.labelled(episode.support[:1], len(episode.classes))
    return support.features[support.labels == 1]


def distance(result: Evaluation) -> dict[str, float]:
    return {"query-key distance": fmean(measures.query_key_distance(*pair) for pair in _queries_and_keys(result))}


def attention(result: Evaluation) -> dict[str, float]:
    each = (measures.attention_maps(*pair) for pair in _queries_and_keys(result))
    rows = [(measures.attention_entropy(maps), measures.attention_diversity(maps)) for maps in each]
    return dict(zip(("entropy", "diversity"), np.mean(rows, axis=0).tolist(), strict=True))


def dispersion(result: Evaluation) -> dict[str, float]:
    classes, instances = zip(*_instances(result), strict=True)
    values = (*measures.dispersion(instances, classes), measures.radius(warm_of(result).tokens[1]))
    return dict(zip(("same class", "other class", "within an instance", "tokens"), values, strict=True))


def oracle(result: Evaluation) -> dict[str, float]:
    tally = Tally(result.episodes.classes)
    for episode in _episodes(result):
        tally.add(episode.classes, result.model.predict(episode._replace(support=episode.query)), _truth(episode))
    return {"mIoU from the support": result.report["miou"], "oracle mIoU": tally.scores()[0].iou}


def errors(result: Evaluation) -> dict[str, float]:
    counts, points = np.zeros(3), 0
    for episode in _episodes(result):
        predicted, truth = result.predictions[episode.name].ravel(), _truth(episode)
        counts += measures.error_kinds(torch.from_numpy(predicted), torch.from_numpy(truth))
        points += int(np.count_nonzero(truth >= 0))
    names = (f"{kind.replace('_', ' ')}, % of points" for kind in measures.Errors._fields)
    return dict(zip(names, (100 * counts / points).tolist(), strict=True))


def _episodes(result: Evaluation, stride: int = 1) -> Iterator[Episode]:
    return (result.episodes[number] for number in range(0, len(result.episodes), stride))


def _instances(result: Evaluation) -> Iterator[tuple[int, Tensor]]:
    for episode in _episodes(result, -(-len(result.episodes) // MOST_INSTANCES)):
        if len(features := foreground(result, episode)):
            yield episode.classes[0], features


def _queries_and_keys(result: Evaluation) -> Iterator[tuple[Tensor, Tensor]]:
    return (warm_of(result).queries_and_keys(features) for _, features in _instances(result))


def _truth(episode: Episode) -> np.ndarray:
    return np.concatenate([cloud.labels for cloud in episode.query])
