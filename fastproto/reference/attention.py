"""Attention in which each class's centred points are both keys and values."""

import torch
from torch import Tensor


def class_attention(queries: Tensor, features: Tensor, labels: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return softmax(Q X^T) X and the log-sum-exp of the scores; for an empty class, zeros and -inf."""
    attended, log_sums = torch.empty_like(queries), queries.new_empty(queries.shape[:2])
    for label, class_queries in enumerate(queries):
        centred = features[labels == label] - mean[label]
        scores = class_queries @ centred.T
        attended[label], log_sums[label] = scores.softmax(1) @ centred, scores.logsumexp(1)
    return attended, log_sums


def class_attention_backward(
    queries: Tensor,
    features: Tensor,
    labels: Tensor,
    mean: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    baselines: Tensor,
    with_features: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the queries and of the features (zero in ignored rows; empty if not asked for)."""
    grad_queries = torch.empty_like(queries)
    grad_features = torch.zeros_like(features) if with_features else features.new_empty(0)
    for label, class_queries in enumerate(queries):
        members = labels == label
        centred = features[members] - mean[label]
        weights = (class_queries @ centred.T - log_sums[label, :, None]).exp()
        grad_scores = weights * (grad[label] @ centred.T - baselines[label, :, None])
        grad_queries[label] = grad_scores @ centred
        if with_features:
            grad_features[members] = weights.T @ grad[label] + grad_scores.T @ class_queries
    return grad_queries, grad_features
