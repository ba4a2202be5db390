"""Each kernel in plain PyTorch: the specification of every back end, the float64 oracle, the path for other devices.

Arguments arrive checked and contiguous, in one float type. Any axis but the channels may be empty. Results are new,
contiguous tensors.
"""

from fastproto.reference.attention import class_attention, class_attention_backward
from fastproto.reference.balls import ball_query, kernel_point_sums, kernel_point_sums_backward
from fastproto.reference.distance import knn, min_distance, pair_differences, two_way_distance
from fastproto.reference.edge import edge_conv, edge_conv_backward, edge_conv_statistics
from fastproto.reference.moments import class_affine, class_moments
from fastproto.reference.pooling import neighbour_max, neighbour_max_backward
from fastproto.reference.propagation import propagate_labels
from fastproto.reference.roots import matrix_roots, solve_sylvester
from fastproto.reference.sampling import farthest_point_sample
from fastproto.reference.windows import window_attention, window_attention_backward

__all__ = [
    "ball_query",
    "class_affine",
    "class_attention",
    "class_attention_backward",
    "class_moments",
    "edge_conv",
    "edge_conv_backward",
    "edge_conv_statistics",
    "farthest_point_sample",
    "kernel_point_sums",
    "kernel_point_sums_backward",
    "knn",
    "matrix_roots",
    "min_distance",
    "neighbour_max",
    "neighbour_max_backward",
    "pair_differences",
    "propagate_labels",
    "solve_sylvester",
    "two_way_distance",
    "window_attention",
    "window_attention_backward",
]
