"""An encoder joined to a method, and to the pre-training head: clouds in, a loss or labels out."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastproto.data.datasets import Dataset
from fastproto.data.episodes import Episode
from fastproto.data.protocols import Cloud
from fastproto.driver.checkpoints import State, Weights
from fastproto.encoders.dgcnn import DGCNN, DGCNNSegmenter
from fastproto.method import Clouds, Method
from fastproto.methods import default_options
from fastproto.mpti import ConvergenceError

DATASET_OPTIONS: dict[str, dict[str, Any]] = {"scannet": {"sigma": 5.0}}
NUMERICAL_ERRORS = (ConvergenceError, FloatingPointError)


class EpisodeError(RuntimeError):
    """An episode or batch gave no usable result."""


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in known:
        raise ValueError(f"there is no device {name}; this machine has {', '.join(known)}")
    return torch.device(name)


def method_options(method: str, dataset: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option of the method: those given, then the data set's published ones, then the defaults."""
    options = default_options(method)
    if unknown := [name for name in given if name not in options]:
        raise ValueError(f"--set {unknown[0]}: the options of {method} are {', '.join(options)}")
    published = {name: value for name, value in DATASET_OPTIONS.get(dataset.name, {}).items() if name in options}
    return options | published | dict(given)


def load_state(module: nn.Module, state: State, source: object) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit these settings: {' '.join(str(error).split())}") from error


def load_encoder(weights: Weights, features: str | None, *, learning: bool) -> tuple[DGCNN, str]:
    """Return the encoder and the name of its features, which default to those that the weights were trained with."""
    features = features or weights.features or ("attention" if learning else "edges")
    encoder = DGCNN(features=features)
    if weights.encoder is not None and features == weights.features:
        load_state(encoder, weights.encoder, weights.path)
    elif learning or features == "edges":
        load_state(encoder.backbone, weights.backbone, weights.path)
    else:
        raise ValueError(f"{weights.path} has no layers for --features {features}, and a frozen encoder learns none")
    return encoder, features


def _joined(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def _offsets(clouds: list[Cloud]) -> Tensor:
    return torch.tensor([0, *accumulate(len(cloud.points) for cloud in clouds)])


def _encode(encoder: nn.Module, clouds: list[Cloud]) -> Tensor:
    device = next(encoder.parameters()).device
    return encoder(_joined([cloud.points for cloud in clouds], device), _offsets(clouds))


class Pretraining(nn.Module):
    """Ordinary segmentation of the base classes."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = DGCNNSegmenter(classes)

    def loss(self, clouds: list[Cloud]) -> Tensor:
        logits = _encode(self.encoder, clouds)
        labels = _joined([cloud.labels for cloud in clouds], logits.device)
        return nn.functional.cross_entropy(logits, labels, ignore_index=-1)


class FewShot(nn.Module):
    """A frozen encoder stays in evaluation mode, and the features of the latest keyed clouds are kept."""

    def __init__(self, encoder: DGCNN, method: Method, *, frozen: bool, cache_gb: float) -> None:
        super().__init__()
        self.encoder, self.method, self.frozen = encoder.requires_grad_(not frozen), method, frozen
        self.cache: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._free_bytes = cache_gb * 1e9
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def loss(self, episode: Episode) -> Tensor:
        ways = len(episode.classes)
        return self.method.episode_loss(self._labelled(episode.support, ways), self._labelled(episode.query, ways))

    @torch.no_grad()
    def predict(self, episode: Episode) -> np.ndarray:
        """Return a label for each point of the queries, whose own labels are never looked at."""
        logits = self.method(self._labelled(episode.support, len(episode.classes)), self._features(episode.query))
        best, labels = logits.max(dim=1)
        if not best.isfinite().all():
            raise FloatingPointError("the logits are not finite")
        return labels.cpu().numpy()

    def _labelled(self, clouds: list[Cloud], ways: int) -> Clouds:
        features = self._features(clouds)
        return Clouds(features, _joined([cloud.labels for cloud in clouds], features.device), _offsets(clouds), ways)

    def _features(self, clouds: list[Cloud]) -> Tensor:
        if not self.frozen:
            return _encode(self.encoder, clouds)
        # One cloud at a time, so that rounding cannot depend on what the cache happens to hold.
        features = [self._cached(cloud) for cloud in clouds]
        return torch.cat(features) if len(features) > 1 else features[0]

    def _cached(self, cloud: Cloud) -> Tensor:
        if cloud.key in self.cache:
            self.cache.move_to_end(cloud.key)
            return self.cache[cloud.key]
        features = _encode(self.encoder, [cloud])
        if cloud.key is not None:
            self.cache[cloud.key] = features
            self._free_bytes -= features.nbytes
            while self._free_bytes < 0 and self.cache:
                self._free_bytes += self.cache.popitem(last=False)[1].nbytes
        return features
