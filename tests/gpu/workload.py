"""One call of every GPU kernel in each of its variants, at a chosen size.

An entry here puts a new kernel under the checks of its binaries, of its launches, and of streams and graphs on a GPU.
"""

import torch


def calls(device, points=300, dim=32, classes=2, slots=20):
    """Return {name: (kernel, arguments)}. The values are valid input."""
    source = {"device": "meta"} if device == "meta" else {"generator": torch.Generator().manual_seed(points)}

    def floats(*shape):
        return torch.randn(shape, **source).to(device)

    def integers(limit, *shape):
        return torch.randint(-1, limit, shape, **source).to(device)

    features, space, labels = floats(points, dim), floats(points, 3), integers(classes, points)
    prototypes, mean, per_slot = floats(classes, slots, dim), floats(classes, dim), floats(classes, slots)
    factors = floats(classes, dim, 2 * dim)
    matrices = factors @ factors.mT
    offsets, counts = torch.tensor([0, points // 3, points]), torch.tensor([slots // 2, slots])
    neighbours, weights = integers(points, points, slots), floats(points, slots).abs()
    attention = prototypes / dim, features, labels, mean
    edges = features, floats(points, dim), neighbours, floats(dim, dim), 0.2
    edge_gradients = integers(slots, points, dim), floats(points, dim), floats(dim), floats(dim), floats(dim)
    heads, cells = classes, integers(min(points, 20), points)
    windows = floats(points, 3, heads, 16), floats(heads, 3, slots, 3, 16), space, cells, cells // 4
    windows += integers(points, points // 8 + 1), 1.0, 0.25
    window_gradients = floats(points, heads), floats(points, heads, 16), floats(points, heads)
    geometry = space, neighbours, floats(slots, 3), 2.0
    named = {
        "farthest_point_sample-space": (space, offsets, counts, slots, 0),
        "farthest_point_sample-features": (features, offsets, counts, slots, 0),
        "class_moments": (features, labels, classes),
        "class_affine": (features, labels, mean, matrices, mean),
        "matrix_roots": (matrices, 1e-4),
        "matrix_roots-small_ridge": (matrices, 1e-7),
        "solve_sylvester": (matrices, matrices.flip(0), 1e-4),
        "class_attention": attention,
        "class_attention_backward": (*attention, per_slot, prototypes, per_slot, True),
        "min_distance": (features, prototypes),
        "two_way_distance": (features, labels, prototypes),
        "pair_differences": (features, floats(points, dim), neighbours, weights, True, True),
        "knn-space-few": (space, space, offsets, offsets, min(slots, 24)),
        "knn-space-many": (space, space, offsets, offsets, slots + 100),
        "knn-features-few": (features, features, offsets, offsets, min(slots, 24)),
        "knn-features-many": (features, features, offsets, offsets, slots + 100),
        "edge_conv": edges,
        "edge_conv_statistics": edges,
        "edge_conv_backward": (*edges, *edge_gradients),
        "propagate_labels": (weights, neighbours, floats(points, classes), 0.99, 1e-7, 137),
        "window_attention": windows,
        "window_attention_backward": (*windows, *window_gradients),
        "ball_query": (space, offsets, slots, 0.9),
        "kernel_point_sums": (features, *geometry),
        "kernel_point_sums_backward": (floats(points, dim, slots), *geometry),
        "neighbour_max": (features, neighbours),
        "neighbour_max_backward": (features, neighbours, integers(points, points, dim), points),
    }
    return {name: (name.split("-")[0], arguments) for name, arguments in named.items()}
