"""Labels that keep the classes of concatenated clouds apart."""

import torch
from torch import Tensor

from fastproto.ops.arguments import (
    as_float,
    as_index,
    as_offsets,
    as_size,
    check_offsets,
    check_range,
    floats,
    integers,
)
from fastproto.ops.registration import operator


def cloud_groups(features: Tensor, labels: Tensor, classes: int, offsets: Tensor | None = None) -> Tensor:
    """Return cloud * classes + label for each row of `features`; -1 stays.

    This is an op so that labels and offsets are checked in compiled code too.
    """
    features = as_float("features", features).detach()
    labels, bounds = as_index("labels", labels), as_offsets("offsets", offsets, features)
    return _cloud_groups(features, labels, bounds, as_size("classes", classes))


@operator(
    integers("points"),
    features=floats("points", "channels"),
    labels=integers("points"),
    offsets=integers("bounds", on_host=True),
    classes=int,
)
def _cloud_groups(features: Tensor, labels: Tensor, offsets: Tensor, classes: int) -> Tensor:
    bounds = check_offsets("offsets", offsets, len(labels))
    check_range("labels", labels, classes)
    groups = labels.clone()
    if len(bounds) <= 2:
        return groups
    # On a GPU this is one launch for dozens of clouds, with the offsets by value, as a CUDA graph needs them.
    torch._foreach_add_(groups.tensor_split(bounds[1:-1]), [cloud * classes for cloud in range(len(bounds) - 1)])
    return torch.where(labels < 0, labels, groups)
