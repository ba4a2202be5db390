"""The hot paths in careful, ordinary PyTorch. Every speed ratio has one of these as its denominator.

In float64 they are also the tests' oracle, since they share no code with the package.
"""

import torch
from torch import nn
from torch.nn.functional import leaky_relu


def farthest_point_sample(points, count):
    norms = points.square().sum(1)
    gaps = torch.full_like(norms, torch.inf)
    chosen = torch.zeros(count, dtype=torch.int64, device=points.device)
    for index in range(count - 1):
        newest = chosen[index : index + 1]
        gaps = gaps.minimum((norms + norms[newest]).addmv(points, points[newest][0], alpha=-2))
        chosen[index + 1] = gaps.argmax()
    return chosen


def class_moments(features, labels, classes):
    means, covariances = [], []
    for label in range(classes):
        rows = features[labels == label]
        means.append(rows.mean(0))
        covariances.append(rows.T.cov().view(rows.shape[1], -1))
    return torch.stack(means), torch.stack(covariances)


def matrix_roots(matrices, ridge=1e-4):
    spectrum, basis = torch.linalg.eigh(matrices)
    lifted = spectrum.clamp_min(0) + ridge * spectrum.mean(-1, keepdim=True)
    return tuple((basis * scales[..., None, :]) @ basis.mT for scales in (lifted.sqrt(), lifted.rsqrt()))


def whitened_attention(queries, features, labels, mean, inverse_root, scale):
    results = []
    for label, own_queries in enumerate(queries):
        white = (features[labels == label] - mean[label]) @ inverse_root[label]
        results.append(torch.softmax(scale * own_queries @ white.T, 1) @ white)
    return torch.stack(results)


def min_distance(points, prototypes):
    classes, slots, dim = prototypes.shape
    return torch.cdist(points, prototypes.reshape(-1, dim)).view(-1, classes, slots).min(2)


def two_way_distance(points, labels, prototypes):
    """Return, for each class, its points' and its prototypes' nearest distances."""
    matrices = (torch.cdist(points[labels == label], rows) for label, rows in enumerate(prototypes))
    return [(matrix.min(1).values, matrix.min(0).values) for matrix in matrices]


def knn(points, k):
    return torch.cdist(points, points).topk(k, dim=1, largest=False)


def edge_values(neighbour_term, centre_term, neighbours, weight):
    """Return (points, k, outputs)."""
    return leaky_relu(neighbour_term[neighbours] + centre_term[:, None], 0.2) @ weight.T


def propagate_labels(neighbours, weights, seeds, alpha=0.99):
    """Solve the dense system by Cholesky, which is several times as fast as the published inverse."""
    directed = weights.new_zeros(len(seeds), len(seeds)).scatter_add(1, neighbours, weights)
    affinity = (directed + directed.T).fill_diagonal_(0)
    scales = (affinity.sum(1) + 2.220446049250313e-16).rsqrt()
    system = torch.eye(len(seeds), dtype=seeds.dtype, device=seeds.device) - alpha * scales[:, None] * affinity * scales
    return torch.cholesky_solve(seeds, torch.linalg.cholesky(system))


class EdgeStages(nn.Module):
    """DGCNN's three EdgeConv stages on clouds (clouds, points, 9), with a tensor for every edge."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(*self._layer(2 * inputs), *self._layer(64)) for inputs in (9, 64, 64))

    @staticmethod
    def _layer(inputs):
        return nn.Linear(inputs, 64, bias=False), nn.BatchNorm1d(64), nn.LeakyReLU(0.2, inplace=True)

    def forward(self, rows):
        levels, clouds = [], torch.arange(len(rows), device=rows.device)[:, None, None]
        for stage in self.stages:
            others = rows[clouds, torch.cdist(rows.detach(), rows.detach()).topk(20, largest=False).indices]
            edges = torch.cat([others - rows[:, :, None], rows[:, :, None].expand_as(others)], 3)
            rows = stage(edges.flatten(0, 2)).view(*edges.shape[:3], -1).max(2).values
            levels.append(rows)
        return torch.cat(levels, 2)


class Warm(nn.Module):
    """One-way WARM as the paper writes it, with whitened features, keys and values all stored."""

    def __init__(self, dim=192, tokens=100):
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(2, tokens, dim).normal_(std=(2 / (tokens + dim)) ** 0.5))
        self.query, self.key, self.value = nn.Linear(dim, dim), nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, features, labels):
        mean, covariance = class_moments(features, labels, 2)
        root, inverse_root = matrix_roots(covariance)
        coloured = []
        for label in range(2):
            white = (features[labels == label] - mean[label]) @ inverse_root[label]
            scores = self.query(self.tokens[label]) @ self.key(white).T / features.shape[1] ** 0.5
            attended = self.tokens[label] + scores.softmax(1) @ self.value(white)
            coloured.append(attended @ root[label] + mean[label])
        return torch.stack(coloured)


def warm_loss(prototypes, support, support_labels, query, query_labels):
    distances = min_distance(query, prototypes).values
    gaps = distances.gather(1, query_labels[:, None]) - distances.gather(1, 1 - query_labels[:, None])
    terms = [a.mean() + b.mean() + b.max() for a, b in two_way_distance(support, support_labels, prototypes)]
    return gaps.relu().sum() + 0.5 * sum(terms) / len(terms)
