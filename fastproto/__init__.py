"""Few-shot 3D point cloud segmentation on fast CPU and GPU kernels."""

__version__ = "0.1.0"
