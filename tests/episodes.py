"""Small seeded episodes of features, for the tests of the methods."""

import torch

from fastproto.method import Clouds


def random_episode(ways=2, shots=2, points=40, dim=6, seed=0, dtype=torch.float64):
    """Return support and query: ragged clouds of overlapping classes, with some points ignored."""
    generator = torch.Generator().manual_seed(seed)
    centres = 0.7 * torch.randn(ways + 1, dim, generator=generator, dtype=dtype)

    def clouds(per_way, all_ways):
        labels = []
        for cloud in range(ways * per_way):
            choices = range(-1, ways + 1) if all_ways else (-1, 0, 0, cloud // per_way + 1, cloud // per_way + 1)
            labels.append(torch.tensor(choices)[torch.randint(len(choices), (points + cloud,), generator=generator)])
        offsets, labels = torch.tensor([0, *map(len, labels)]).cumsum(0), torch.cat(labels)
        noise = 0.5 * torch.randn(len(labels), dim, generator=generator, dtype=dtype)
        return Clouds((centres[labels] + noise).requires_grad_(), labels, offsets, ways, base_labels=labels)

    return clouds(shots, all_ways=False), clouds(1, all_ways=True)


def each_cloud(clouds):
    sizes = clouds.offsets.diff().tolist()
    return zip(clouds.features.split(sizes), clouds.labels.split(sizes), strict=True)


def literal_farthest(rows, count, start=0):
    picks = [start]
    while len(picks) < min(count, len(rows)):
        picks.append(int((rows[:, None] - rows[picks]).square().sum(2).amin(1).argmax()))
    return picks


@torch.no_grad()
def shake(module, amount=0.3):
    """Move every parameter, so that none is at a special starting value."""
    for parameter in module.parameters():
        parameter += amount * torch.randn_like(parameter)
    return module


def assert_same_values_and_gradients(ours, literal, inputs, tolerance=1e-9):
    torch.testing.assert_close(ours, literal, atol=tolerance, rtol=tolerance)
    probe = torch.randn(ours.shape, dtype=ours.dtype, generator=torch.Generator().manual_seed(1))
    gradients = [
        torch.autograd.grad(out, inputs, probe, retain_graph=True, materialize_grads=True) for out in (ours, literal)
    ]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)
