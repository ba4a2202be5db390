"""The hot paths as differentiable torch ops. Points are rows; a label or an index of -1 means none."""

from fastproto.ops.attention import whitened_attention
from fastproto.ops.balls import ball_query, kernel_point_sums
from fastproto.ops.distance import Nearest, TwoWay, min_distance, two_way_distance
from fastproto.ops.edge import EdgeStatistics, edge_conv, edge_conv_statistics
from fastproto.ops.groups import cloud_groups
from fastproto.ops.moments import Moments, class_moments
from fastproto.ops.neighbours import knn
from fastproto.ops.pooling import neighbour_max
from fastproto.ops.propagation import Propagation, propagate_labels
from fastproto.ops.roots import Roots, matrix_roots, root_residual
from fastproto.ops.sampling import farthest_point_sample
from fastproto.ops.windows import window_attention

__all__ = [
    "EdgeStatistics",
    "Moments",
    "Nearest",
    "Propagation",
    "Roots",
    "TwoWay",
    "ball_query",
    "class_moments",
    "cloud_groups",
    "edge_conv",
    "edge_conv_statistics",
    "farthest_point_sample",
    "kernel_point_sums",
    "knn",
    "matrix_roots",
    "min_distance",
    "neighbour_max",
    "propagate_labels",
    "root_residual",
    "two_way_distance",
    "whitened_attention",
    "window_attention",
]
