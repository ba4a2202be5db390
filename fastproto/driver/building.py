"""From weights, a method's name and its options to a model."""

from collections.abc import Mapping
from typing import Any

from fastproto.coseg import COSeg
from fastproto.driver.features import FeatureCache
from fastproto.driver.models import NETWORKS, COSegFewShot, FewShot
from fastproto.driver.recipes import DATASET_OPTIONS, ENCODERS, EVALUATION_CACHE_GB
from fastproto.driver.weights import Weights
from fastproto.methods import build_method, check_options, default_options
from fastproto.states import load_state


def method_options(method: str, dataset: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option of the method: those given, then the data set's published ones, then the defaults."""
    options = default_options(method)
    if unknown := [name for name in given if name not in options]:
        raise ValueError(f"--set {unknown[0]}: the options of {method} are {', '.join(options)}")
    published = {name: value for name, value in DATASET_OPTIONS.get(dataset or "", {}).items() if name in options}
    return options | published | dict(given)


def load_encoder(weights: Weights, features: str | None, *, learning: bool) -> tuple[Any, str]:
    """Return the encoder and the name of its features, which default to those that the weights were trained with."""
    kind = ENCODERS[weights.kind]
    features = features or weights.encoder_features or (kind.learning_features if learning else kind.features[0])
    encoder = NETWORKS[weights.kind].encoder(features=features)
    if weights.encoder is not None and features == weights.encoder_features:
        load_state(encoder, weights.encoder, weights.path)
    elif learning or len(encoder.state_dict()) == len(encoder.backbone.state_dict()):
        load_state(encoder.backbone, weights.backbone, weights.path)
    else:
        raise ValueError(f"{weights.path} has no layers for --features {features}, and a frozen encoder learns none")
    return encoder, features


def _build_coseg(
    weights: Weights, options: Mapping[str, Any], features: str | None, *, frozen: bool, cache: FeatureCache
) -> FewShot:
    if weights.kind != "stratified":
        raise ValueError(f"coseg needs a Stratified Transformer, and {weights.path} holds a {weights.kind} encoder")
    if features not in (None, "joined"):
        raise ValueError(f"coseg always reads the joined features, not --features {features}")
    check_options("coseg", options)
    network = COSeg(**options)
    load_state(network.encoder.backbone, weights.backbone, weights.path)
    return COSegFewShot(network.encoder, network.head, frozen=frozen, cache=cache)


def build_model(
    weights: Weights,
    method: str,
    options: Mapping[str, Any],
    features: str | None,
    *,
    dataset: str | None,
    frozen: bool,
    cache: FeatureCache,
) -> FewShot:
    """Return an untrained method on the weights' encoder."""
    options = method_options(method, dataset, options)
    if method == "coseg":
        model, features = _build_coseg(weights, options, features, frozen=frozen, cache=cache), "joined"
    else:
        encoder, features = load_encoder(weights, features, learning=not frozen)
        model = FewShot(encoder, build_method(method, encoder.dim, **options), frozen=frozen, cache=cache)
    model.encoder_identity = (weights.digest(), features)
    model.settings = {"method": method, "options": options, "encoder": weights.kind, "features": features}
    return model


def load_model(
    weights: Weights,
    method: str | None = None,
    options: Mapping[str, Any] = {},
    features: str | None = None,
    *,
    dataset: str | None = None,
    cache: FeatureCache | None = None,
) -> FewShot:
    """Return, ready to predict, the file's own method, or the named one without weights on the file's encoder."""
    state = None
    if method is None:
        if weights.method is None:
            raise ValueError(f"{weights.path} holds only an encoder; give it as --encoder-weights, with a --method")
        if features not in (None, weights.encoder_features):
            raise ValueError(f"{weights.path} was trained on {weights.encoder_features} features, not {features}")
        method, state, options = weights.method, weights.method_state, {**weights.method_options, **options}
    cache = cache or FeatureCache(EVALUATION_CACHE_GB)
    model = build_model(weights, method, options, features, dataset=dataset, frozen=True, cache=cache)
    if state is not None:
        load_state(model.method, state, weights.path)
    elif model.method.state_dict():
        raise ValueError(f"{method} has weights of its own; train it, and give the run as --checkpoint")
    return model.eval()
