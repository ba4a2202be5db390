"""The Stratified Transformer written out densely, one formula at a time, over a state dict with COSeg's keys."""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional

WIDTHS, DEPTHS = (48, 96, 192), (2, 2, 6)


def corner(points, side=0.7):
    """Coloured points on a floor and two walls, at millimetre precision as real scans are."""
    xyz = (torch.rand(points, 3) * side * (torch.arange(points)[:, None] % 3 != torch.arange(3))).round(decimals=3)
    return torch.cat([xyz + torch.rand(3).round(decimals=3) / 10, torch.rand(points, 3)], 1)


def batch(*sizes, side=0.7):
    return torch.cat([corner(size, side) for size in sizes]), torch.tensor([0, *accumulate(sizes)], device="cpu")


def squares(queries, points):
    x, y, z = (queries[:, None] - points).square().unbind(2)
    return x + y + z


def farthest(xyz, count):
    picks, nearest = [0], torch.full((len(xyz),), torch.inf)
    while len(picks) < count:
        nearest = nearest.minimum(squares(xyz[picks[-1:]], xyz)[0])
        picks.append(nearest.argmax().item())
    return torch.tensor(picks)


def interpolate(values, source, target):
    nearest = squares(target, source).sqrt().argsort(stable=True)[:, :3]
    weights = 1 / ((target[:, None].double() - source[nearest]).norm(dim=2, keepdim=True) + 1e-8)
    return (weights * values[nearest]).sum(1) / weights.sum(1)


def kpconv(state, key, features, xyz, reach, radius):
    inside = squares(xyz, xyz) <= torch.tensor(radius) ** 2
    i, j = (inside & (inside.cumsum(1) <= 34)).nonzero().T
    gaps = (xyz[j].double() - xyz[i])[:, None] - state[f"{key}.K_points"]
    influence = (1 - gaps.norm(dim=2) / reach).clamp_min(0)
    terms = torch.einsum("ek,ec,kcd->ed", influence, features[j], state[f"{key}.weight"])
    return terms.new_zeros(len(xyz), terms.shape[1]).index_add(0, i, terms)


def linear(state, key, features):
    return functional.linear(features, state[f"{key}.weight"], state.get(f"{key}.bias"))


def layer_norm(state, key, features):
    return functional.layer_norm(features, state[f"{key}.weight"].shape, state[f"{key}.weight"], state[f"{key}.bias"])


def batch_norm(state, key, features):
    scaled = (features - state[f"{key}.running_mean"]) / (state[f"{key}.running_var"] + 1e-5).sqrt()
    return scaled * state[f"{key}.weight"] + state[f"{key}.bias"]


def dense_attention(qkv, tables, xyz, allowed, window):
    """qkv is (points, 3, heads, dim), tables (3, bins, heads, dim, 3), and allowed (points, points)."""
    (q, k, v), bins, xyz = qkv.unbind(1), tables.shape[1], xyz.float()
    q = q / q.shape[2] ** 0.5
    offsets = ((xyz[:, None] - xyz) * 1e5).round() / xyz.new_tensor(1e5)
    t = ((offsets + 2 * window - 1e-4) / xyz.new_tensor(4 * window / bins)).long().clamp(0, bins - 1)
    logits, hots = torch.einsum("ihc,jhc->ijh", q, k), functional.one_hot(t, bins).to(q)
    logits = logits + torch.einsum("ijab,iabh->ijh", hots, torch.einsum("ihc,bhca->iabh", q, tables[0]))
    logits = logits + torch.einsum("ijab,jabh->ijh", hots, torch.einsum("jhc,bhca->jabh", k, tables[1]))
    weights = logits.masked_fill(~allowed[..., None], -1e300).softmax(1) * allowed[..., None]
    placed = torch.einsum("iabh,bhca->ihc", torch.einsum("ijh,ijab->iabh", weights, hots), tables[2])
    return torch.einsum("ijh,jhc->ihc", weights, v) + placed


def block(state, key, x, xyz, origin, window, odd):
    def together(side):
        cells = ((xyz + odd * side / 2 - origin) / side).floor()
        return (cells[:, None] == cells).all(2)

    sparse = torch.isin(torch.arange(len(xyz)), farthest(xyz, len(xyz) // 8 + 1))
    qkv = linear(state, f"{key}.attn.qkv", layer_norm(state, f"{key}.norm1", x)).view(len(x), 3, -1, 16)
    tables = torch.stack([state[f"{key}.attn.relative_pos_{part}_table"] for part in ("query", "key", "value")])
    attended = dense_attention(qkv, tables, xyz, together(window) | (together(2 * window) & sparse), window)
    x = x + linear(state, f"{key}.attn.proj", attended.flatten(1))
    hidden = functional.gelu(linear(state, f"{key}.mlp.fc1", layer_norm(state, f"{key}.norm2", x)))
    return x + linear(state, f"{key}.mlp.fc2", hidden)


def backbone(state, clouds):
    """Return for each stage the (features, xyz, input rows) of each float32 cloud of one batch, in evaluation mode."""
    current, stages = [], []
    for cloud in clouds:
        xyz, colour_first = cloud[:, :3], cloud[:, [3, 4, 5, 0, 1, 2]].double()
        x = kpconv(state, "stem_layer.0.kpconv", colour_first, xyz, 0.04, 0.1)
        x = functional.leaky_relu(batch_norm(state, "stem_layer.0.bn.batch_norm", x), 0.2)
        current.append((x, xyz, torch.arange(len(xyz))))
    for stage, depth in enumerate(DEPTHS):
        origin, window = torch.cat([xyz for _, xyz, _ in current]).amin(0), 0.16 * 2**stage
        for number in range(depth):
            key = f"layers.{stage}.blocks.{number}"
            current = [(block(state, key, x, xyz, origin, window, number % 2), xyz, rows) for x, xyz, rows in current]
        stages.append(current)
        if stage == 2:
            break
        ends = accumulate([len(current[0][0]) // 4 + 1, *(len(x) / 4 + 1 for x, _, _ in current[1:])])
        current = []
        for (x, xyz, rows), (begin, end) in zip(stages[-1], pairwise([0, *map(int, ends)]), strict=True):
            centres, key = farthest(xyz, end - begin), f"layers.{stage}.downsample"
            nearest = squares(xyz[centres], xyz).sqrt().argsort(stable=True)[:, :16]
            pooled = linear(state, f"{key}.linear", layer_norm(state, f"{key}.norm", x[nearest])).amax(1)
            current.append((pooled, xyz[centres], rows[centres]))
    return stages


def classifier(state, x):
    return linear(state, "classifier.3", batch_norm(state, "classifier.1", linear(state, "classifier.0", x)).relu())


def linear_keys(key, outputs, inputs):
    return {f"{key}.weight": torch.randn(outputs, inputs) / inputs**0.5, f"{key}.bias": torch.randn(outputs) / 10}


def norm_keys(key, *shape, running=False):
    state = {f"{key}.weight": torch.rand(shape) + 0.5, f"{key}.bias": torch.randn(shape) / 10}
    statistics = {"running_mean": torch.randn(shape) / 10, "running_var": torch.rand(shape) + 0.5}
    statistics["num_batches_tracked"] = torch.tensor(7)
    return state | {f"{key}.{name}": value for name, value in statistics.items() if running}


def pretraining_state(classes=7):
    """Random tensors under the keys of COSeg's pre-training files."""
    state = {
        "stem_layer.0.kpconv.K_points": torch.randn(15, 3) * 0.03,
        "stem_layer.0.kpconv.weight": torch.randn(15, 6, 48) / 5,
    } | norm_keys("stem_layer.0.bn.batch_norm", 48, running=True)
    for stage, (width, depth) in enumerate(zip(WIDTHS, DEPTHS, strict=True)):
        for key in (f"layers.{stage}.blocks.{number}" for number in range(depth)):
            state |= norm_keys(f"{key}.norm1", width) | norm_keys(f"{key}.norm2", width)
            for part in "query", "key", "value":
                state[f"{key}.attn.relative_pos_{part}_table"] = torch.randn(64, width // 16, 16, 3) / 10
            state |= linear_keys(f"{key}.attn.qkv", 3 * width, width) | linear_keys(f"{key}.attn.proj", width, width)
            state |= linear_keys(f"{key}.mlp.fc1", 4 * width, width) | linear_keys(f"{key}.mlp.fc2", width, 4 * width)
        state |= norm_keys(f"layers.{stage}.downsample.norm", width)
        state[f"layers.{stage}.downsample.linear.weight"] = torch.randn(2 * width, width) / width**0.5
    state |= linear_keys("classifier.0", 192, 192) | norm_keys("classifier.1", 192, running=True)
    return state | linear_keys("classifier.3", classes, 192)
