"""Few-shot 3D point cloud segmentation on fast CPU and GPU kernels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastproto.driver.segmenting import segment

__all__ = ["segment"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """Load `segment`, and torch with it, on first use."""
    if name != "segment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastproto.driver.segmenting import segment

    return segment
