"""COSeg's head joined to its encoder, which it fine-tunes."""

import torch
from torch import Tensor, nn

from fastproto.coseg.head import Head
from fastproto.encoders.stratified import Sampled, StratifiedTransformer, carry, interpolate
from fastproto.method import Clouds
from fastproto.prototypes import cross_entropy


class COSeg(nn.Module):
    """COSeg with its encoder. Its weights are tied to the number of ways.

    It takes raw clouds: the `features` of a `Clouds` are the points (n, 6), xyz in metres and rgb in [0, 1].

        loss = model.loss(support, query, calibrate=epoch > 0)  # both with their base_labels
        logits = model(support, query_points, query_offsets)  # (n, ways + 1), for every query point

    Pre-training supplies `encoder.backbone` and `head.classifier`.

    Args:
        base_classes: how many classes it is trained on, the background not counted.
        layers: of hyper-correlation augmentation; published are 2 on S3DIS and 4 on ScanNet.
        coupled: as for `StratifiedTransformer`.
        xavier_everywhere: as the release does, also draw the calibration's layer norm and the decoder's kernel points
            from Xavier's distribution, which puts most of those points out of any neighbour's reach.
    """

    def __init__(
        self,
        ways: int = 1,
        base_classes: int = 6,
        *,
        layers: int = 2,
        coupled: bool = False,
        xavier_everywhere: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = StratifiedTransformer("joined", coupled=coupled)
        self.head = Head(ways, base_classes, layers, xavier_everywhere)

    def forward(self, support: Clouds, query: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return logits (points, ways + 1) for concatenated query clouds (points, 6)."""
        examples = _on_kept_points(support, self.encoder(support.features, support.offsets))
        encoded = self.encoder(query, offsets)
        xyz = query[encoded.rows, :3]
        logits = self.head(examples, torch.cat([xyz, encoded.features], 1), encoded.offsets)
        bounds = encoded.offsets.new_tensor([0, len(query)]) if offsets is None else offsets
        return interpolate(logits, xyz, query[:, :3], encoded.offsets, bounds)

    def loss(self, support: Clouds, query: Clouds, *, calibrate: bool = True) -> Tensor:
        """Return the episode's loss plus that of the base classes. In training mode, update the base prototypes.

        `calibrate=False` skips base prototype calibration, as the recipe does in its first epoch.
        """
        return fine_tuning_loss(self.encoder, self.head, support, query, calibrate=calibrate)


def fine_tuning_loss(
    encoder: StratifiedTransformer, head: Head, support: Clouds, query: Clouds, *, calibrate: bool
) -> Tensor:
    """Return `COSeg.loss` of an encoder and a head that are held apart."""
    examples = _on_kept_points(support, encoder(support.features, support.offsets))
    fine, coarse = encoder.backbone(query.features, query.offsets)
    kept = _on_kept_points(query, encoder.select(fine, coarse, query.features))
    loss = head.episode_loss(examples, kept, calibrate=calibrate)
    assert kept.base_labels is not None  # The head has refused that.
    base_logits = carry(coarse._replace(features=head.classifier(coarse.features)), fine, query.features)
    return loss + cross_entropy(base_logits, kept.base_labels)


def _on_kept_points(clouds: Clouds, encoded: Sampled) -> Clouds:
    """Return raw clouds as the head takes them."""
    for name, labels in ("labels", clouds.labels), ("base_labels", clouds.base_labels):
        if labels is not None and labels.shape != clouds.features.shape[:1]:
            raise ValueError(f"{name} must have shape ({len(clouds.features)},), not {tuple(labels.shape)}")
    features = torch.cat([clouds.features[encoded.rows, :3], encoded.features], 1)
    base_labels = None if clouds.base_labels is None else clouds.base_labels[encoded.rows]
    return Clouds(features, clouds.labels[encoded.rows], encoded.offsets, clouds.ways, base_labels)
