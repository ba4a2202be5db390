"""COSeg written out one formula at a time, over a state dict with its release's keys."""

import torch
from torch.nn import functional

from tests import stratified
from tests.stratified import batch_norm, layer_norm, linear, linear_keys, norm_keys


def few_shot_state(ways=1, base_classes=6, layers=2):
    """Random tensors under the keys of the release's few-shot files."""
    state = {f"encoder.{key}": value for key, value in stratified.pretraining_state(base_classes + 1).items()}
    state |= {"base_prototypes": torch.randn(base_classes, 192), "criterion.weight": torch.tensor([0.1] + [1] * ways)}
    linears = {"bk_ffn.0": (768, 288), "bk_ffn.3": (192, 768), "lin1.0": (192, 100)}
    linears |= {"bg_proto_reduce.fc1": (400 * ways, 100 * ways), "bg_proto_reduce.fc2": (100, 400 * ways)}
    linears |= {"cls.0": (192, 192), "cls.3": (ways + 1, 192)}
    for layer in range(layers):
        for key in (f"agglayers.{layer}.{kind}_attention" for kind in ("spatial", "class")):
            linears |= {f"{key}.attention.{part}": (192, 192) for part in "qkv"}
            linears |= {f"{key}.MLP.0": (768, 192), f"{key}.MLP.2": (192, 768)}
            state |= norm_keys(f"{key}.norm1", 192) | norm_keys(f"{key}.norm2", 192)
        state |= norm_keys(f"{key}.norm_xbg", 2, 192) | {f"{key}.base_merge.weight": torch.randn(1, 2, 1)}
    if ways == 1:
        state |= norm_keys("class_reduce.0", 192)
        state |= {"class_reduce.1.weight": torch.randn(1, 2, 1), "class_reduce.1.bias": torch.randn(1)}
    else:
        flat = 192 * (ways + 1)
        linears |= {"class_reduce.fc1": (4 * flat, flat), "class_reduce.fc2": (192, 4 * flat)}
    for key, shape in linears.items():
        state |= linear_keys(key, *shape)
    for key, shape in ("kpconv.unary_1", (48, 192)), ("kpconv.unary_2", (192, 48)):
        state |= {f"{key}.0.weight": torch.randn(shape) / 10} | norm_keys(f"{key}.1.batch_norm", shape[0], running=True)
    state |= {"kpconv.kpconv.K_points": torch.randn(15, 3) * 0.06, "kpconv.kpconv.weight": torch.randn(15, 48, 48) / 20}
    return state | norm_keys("kpconv.bn.batch_norm", 192, running=True)


def mlp(state, first, second, x):
    return linear(state, second, linear(state, first, x).relu())


def encode(state, clouds):
    """Return features, xyz, input rows and base-class logits on the middle level of each cloud."""
    encoder = {key.removeprefix("encoder."): value for key, value in state.items()}
    results = []
    for (fine, xyz, rows), (coarse, coarse_xyz, _) in zip(*stratified.backbone(encoder, clouds)[1:], strict=True):
        joined = torch.cat([fine, stratified.interpolate(coarse, coarse_xyz, xyz)], 1)
        base = stratified.interpolate(stratified.classifier(encoder, coarse), coarse_xyz, xyz)
        results.append((mlp(state, "bk_ffn.0", "bk_ffn.3", joined), xyz, rows, base))
    return results


def clustered(features, xyz, count):
    if len(features) <= count:
        return torch.cat([features, features.new_zeros(count - len(features), 192)])
    seeds = features[stratified.farthest(xyz, count)]
    nearest = (features[:, None] - seeds).norm(dim=2).argmin(1)
    return torch.stack([features[nearest == i].mean(0) if i in nearest else seeds[i] for i in range(count)])


def prototypes(state, encoded, masks, ways):
    count = 100 // (len(masks) // ways)
    background, foreground = (
        torch.cat(
            [
                clustered(features[mask[rows] == side], xyz[mask[rows] == side], count)
                for (features, xyz, rows, _), mask in zip(encoded, masks, strict=True)
            ]
        )
        for side in (False, True)
    )
    if ways > 1:
        background = mlp(state, "bg_proto_reduce.fc1", "bg_proto_reduce.fc2", background.T).T
    return torch.cat([background, foreground])


def block(state, key, x):
    """Attend along the first axis."""
    normed = layer_norm(state, f"{key}.norm1", x)
    q, k, v = (linear(state, f"{key}.attention.{part}", normed).unflatten(2, (4, 48)) for part in "qkv")
    scores = torch.einsum("ibhc,jbhc->ijbh", functional.elu(q) + 1, functional.elu(k) + 1)
    x = x + (torch.einsum("ijbh,jbhc->ibhc", scores, v) / (scores.sum(1)[..., None] + 1e-6)).flatten(2)
    return x + mlp(state, f"{key}.MLP.0", f"{key}.MLP.2", layer_norm(state, f"{key}.norm2", x))


def logits(state, slots, features, xyz, base_rows):
    """Return the logits of one query cloud. Without `base_rows` there is no calibration."""
    x = functional.cosine_similarity(features[:, None], slots, dim=2).view(len(xyz), -1, 100)
    x = linear(state, "lin1.0", x).relu()
    for layer in range(sum(key.endswith("base_merge.weight") for key in state)):
        x, key = x + block(state, f"agglayers.{layer}.spatial_attention", x), f"agglayers.{layer}.class_attention"
        if base_rows is not None:
            guidance = functional.cosine_similarity(features[:, None], base_rows, dim=2).amax(1)
            both = layer_norm(state, f"{key}.norm_xbg", torch.stack([x[:, 0], guidance[:, None].repeat(1, 192)], 1))
            x = torch.cat([functional.conv1d(both, state[f"{key}.base_merge.weight"]), x[:, 1:]], 1)
        x = x + block(state, key, x.transpose(0, 1)).transpose(0, 1)
    if x.shape[1] == 2:
        x = layer_norm(state, "class_reduce.0", x)
        x = functional.conv1d(x, state["class_reduce.1.weight"], state["class_reduce.1.bias"])[:, 0].relu()
    else:
        x = mlp(state, "class_reduce.fc1", "class_reduce.fc2", x.flatten(1))

    def unary(key, x):
        return functional.leaky_relu(batch_norm(state, f"{key}.1.batch_norm", linear(state, f"{key}.0", x)), 0.2)

    convolved = stratified.kpconv(state, "kpconv.kpconv", unary("kpconv.unary_1", x), xyz, 0.08, 0.2)
    return mlp(state, "cls.0", "cls.3", x + unary("kpconv.unary_2", convolved))
