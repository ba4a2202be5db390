"""An encoder joined to a method, and to the pre-training head: clouds in, a loss or labels out."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastproto.coseg import fine_tuning_loss
from fastproto.data.episodes import Episode
from fastproto.data.protocols import Cloud
from fastproto.driver.features import Encoded, FeatureCache
from fastproto.driver.recipes import UNCALIBRATED
from fastproto.driver.weights import Weights
from fastproto.encoders.dgcnn import DGCNN, DGCNNSegmenter
from fastproto.encoders.stratified import StratifiedSegmenter, StratifiedTransformer, interpolate
from fastproto.method import Clouds
from fastproto.mpti import ConvergenceError
from fastproto.prototypes import cross_entropy
from fastproto.states import load_state

NUMERICAL_ERRORS = (ConvergenceError, FloatingPointError)


class EpisodeError(RuntimeError):
    """An episode or batch gave no usable result."""


class Networks(NamedTuple):
    """One kind of encoder."""

    encoder: Callable[..., Any]
    segmenter: Callable[[int], nn.Module]  # the same backbone under its pre-training head
    channels: int  # that it reads of a cloud's nine


NETWORKS = {
    "dgcnn": Networks(DGCNN, DGCNNSegmenter, 9),
    "stratified": Networks(StratifiedTransformer, StratifiedSegmenter, 6),
}


class Model(nn.Module):
    """Takes clouds as they are loaded. `precision` is the encoder's; a method always computes in float32."""

    encoder: Any

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.channels, self.precision = NETWORKS[kind].channels, "float32"
        self.done = 1.0  # the fraction of its training that lies behind it

    def _joined(self, arrays: list[Any]) -> Tensor:
        device = next(self.parameters()).device
        values = torch.from_numpy(np.concatenate(arrays))
        return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)

    def _points(self, clouds: list[Cloud]) -> Tensor:
        return self._joined([cloud.points[:, : self.channels] for cloud in clouds])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(next(self.parameters()).device.type, torch.bfloat16, self.precision == "bfloat16")

    def _run_encoder(self, clouds: list[Cloud]) -> Encoded:
        offsets = _offsets([len(cloud.points) for cloud in clouds])
        with self._autocast():
            result = self.encoder(self._points(clouds), offsets)
        encoded = Encoded(result, None, offsets) if isinstance(result, Tensor) else Encoded(*result)
        return encoded._replace(features=encoded.features.float())


class Pretraining(Model):
    """Ordinary segmentation of the base classes."""

    def __init__(self, kind: str, classes: int) -> None:
        super().__init__(kind)
        self.encoder = NETWORKS[kind].segmenter(classes)

    def loss(self, clouds: list[Cloud]) -> Tensor:
        encoded = self._run_encoder(clouds)
        return cross_entropy(encoded.features, encoded.of_rows(self._joined([cloud.labels for cloud in clouds])))


class FewShot(Model):
    """A frozen encoder stays in evaluation mode, and the features of keyed clouds are cached."""

    def __init__(self, encoder: Any, method: Any, *, frozen: bool, cache: FeatureCache) -> None:
        super().__init__(next(name for name, kind in NETWORKS.items() if type(encoder) is kind.encoder))
        self.encoder, self.method, self.frozen = encoder.requires_grad_(not frozen), method, frozen
        self.settings: dict[str, Any] = {}  # the names and options that it was built from
        self.cache, self.encoder_identity = cache, object()  # equal for encoders that give equal features
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def loss(self, episode: Episode) -> Tensor:
        ways = len(episode.classes)
        return self.method.episode_loss(self.labelled(episode.support, ways), self.labelled(episode.query, ways))

    def logits(self, support: list[Cloud], query: list[Cloud], ways: int) -> Tensor:
        """Return logits (points, ways + 1) for every point of the queries, whose own labels are never looked at."""
        examples, encoded = self.labelled(support, ways), self.encode(query)
        return self.spread(self.method(examples, encoded.features), encoded, query)

    @torch.no_grad()
    def predict(self, episode: Episode) -> np.ndarray:
        """Return a label for each point of the queries."""
        best, labels = self.logits(episode.support, episode.query, len(episode.classes)).max(dim=1)
        if not best.isfinite().all():
            raise FloatingPointError("the logits are not finite")
        return labels.cpu().numpy()

    def labelled(self, clouds: list[Cloud], ways: int) -> Clouds:
        """Return the clouds as a method takes them."""
        return self._with_labels(self.encode(clouds), clouds, ways)

    def encode(self, clouds: list[Cloud]) -> Encoded:
        if not self.frozen:
            return self._run_encoder(clouds)
        # One cloud at a time, so that a cloud's features cannot depend on what the cache happens to hold.
        parts = [self._cached(cloud) for cloud in clouds]
        if len(parts) == 1:
            return parts[0]
        starts = accumulate((len(cloud.points) for cloud in clouds), initial=0)
        rows = [part.rows + start for part, start in zip(parts, starts, strict=False) if part.rows is not None]
        features = [part.features for part in parts]
        return Encoded(torch.cat(features), torch.cat(rows) if rows else None, _offsets(map(len, features)))

    def spread(self, values: Tensor, encoded: Encoded, clouds: list[Cloud]) -> Tensor:
        """Interpolate values (points with features, width) to every point of the clouds. -inf stays -inf."""
        if encoded.rows is None:
            return values
        xyz = self._joined([cloud.points[:, :3] for cloud in clouds])
        return interpolate(
            values, xyz[encoded.rows], xyz, encoded.offsets, _offsets(len(cloud.points) for cloud in clouds)
        )

    def _with_labels(self, encoded: Encoded, clouds: list[Cloud], ways: int) -> Clouds:
        labels = encoded.of_rows(self._joined([cloud.labels for cloud in clouds]))
        base_labels = None
        if clouds[0].base_labels is not None:
            base_labels = encoded.of_rows(self._joined([cloud.base_labels for cloud in clouds]))
        return Clouds(encoded.features, labels, encoded.offsets, ways, base_labels)

    def _cached(self, cloud: Cloud) -> Encoded:
        if cloud.key is None:
            return self._run_encoder([cloud])
        key = (self.encoder_identity, self.precision, next(self.parameters()).device, cloud.key)
        return self.cache.get(key, lambda: self._run_encoder([cloud]))


class COSegFewShot(FewShot):
    """The method is COSeg's head. It reads coordinates too, and as it outweighs the encoder, shares its `precision`."""

    def take_classifier(self, weights: Weights, *, same_classes: bool) -> None:
        """Start the base-class loss from the weights' own classifier, if that is one for these classes."""
        own = self.method.classifier
        if same_classes and weights.classifier and weights.classifier["3.bias"].shape == own[3].bias.shape:
            load_state(own, weights.classifier, weights.path)
        elif not self.frozen:
            weights.notes.append(f"{weights.path} has no classifier for these base classes, so COSeg starts a new one")

    def loss(self, episode: Episode) -> Tensor:
        ways, calibrate = len(episode.classes), self.done >= UNCALIBRATED
        # The base-class loss only shapes the encoder, so a frozen one goes without it.
        prepare = self.labelled if self.frozen else self._raw
        support, query = prepare(episode.support, ways), prepare(episode.query, ways)
        with self._autocast():
            if self.frozen:
                return self.method.episode_loss(support, query, calibrate=calibrate)
            return fine_tuning_loss(self.encoder, self.method, support, query, calibrate=calibrate)

    def logits(self, support: list[Cloud], query: list[Cloud], ways: int) -> Tensor:
        examples, encoded = self.labelled(support, ways), self.encode(query)
        with self._autocast():
            logits = self.method(examples, encoded.features, encoded.offsets)
        return self.spread(logits, encoded, query)

    def encode(self, clouds: list[Cloud]) -> Encoded:
        together = self.encoder.backbone.coupled and len(clouds) > 1
        encoded = self._run_encoder(clouds) if together else super().encode(clouds)
        return encoded._replace(features=torch.cat([encoded.of_rows(self._points(clouds))[:, :3], encoded.features], 1))

    def _raw(self, clouds: list[Cloud], ways: int) -> Clouds:
        offsets = _offsets(len(cloud.points) for cloud in clouds)
        return self._with_labels(Encoded(self._points(clouds), None, offsets), clouds, ways)


def _offsets(sizes: Iterable[int]) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], device="cpu")
