"""COSeg (An et al., CVPR 2024): few-shot segmentation by optimising query-to-prototype correlations."""

from fastproto.coseg.head import Head
from fastproto.coseg.keys import Release, convert_state
from fastproto.coseg.model import COSeg, fine_tuning_loss

__all__ = ["COSeg", "Head", "Release", "convert_state", "fine_tuning_loss"]
