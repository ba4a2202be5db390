"""Labelling a whole scan from a few labels: `fastproto segment` and `fastproto.segment`."""

from fastproto.driver.segmenting.command import segment

__all__ = ["segment"]
