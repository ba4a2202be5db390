"""The studies, with the mIoUs that the papers give for them on S3DIS fold 0, 1-way 1-shot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastproto.driver.recipes import METHODS

STARTS = 1000


class Setting(NamedTuple):
    label: str
    method: str
    options: Mapping[str, Any] = {}
    published: float | None = None


class Study(NamedTuple):
    """Gains are over the first setting. `probe` and `plot` name functions of those two modules."""

    summary: str
    settings: list[Setting]
    probe: str | None = None
    plot: str = "scores"
    ways: tuple[int, ...] = (1,)
    shots: tuple[int, ...] = (1,)


def _sweep(
    method: str, name: str, published: Mapping[float, float | None], *options: str, **fixed: Any
) -> list[Setting]:
    """Return a setting for each value, which all the options take."""
    return [
        Setting(f"{name} {value}", method, dict.fromkeys(options, value) | fixed, score)
        for value, score in published.items()
    ]


def _aligned(alignment: str, restore: bool, published: float) -> Setting:
    label = f"{alignment} and restore" if restore else alignment
    return Setting(label, "warm", {"alignment": alignment, "restore": restore}, published)


def _bpa(label: str, published: float, **options: Any) -> Setting:
    return Setting(label, "attmpti-qge", {"hr": False, **options}, published)


def _hr(label: str, published: float, **options: Any) -> Setting:
    return Setting(label, "attmpti-qge", {"bpa": False, **options}, published)


_PLAIN, _WARM = _aligned("none", False, 47.3), _aligned("whiten", True, 60.2)
_ATTMPTI, _QGE = Setting("AttMPTI", "attmpti", {}, 66.3), Setting("with both", "attmpti-qge", {}, 74.3)

STUDIES = {
    "comparison": Study(
        "every method by ways, shots and folds", [Setting(name, name) for name in METHODS], ways=(1, 2), shots=(1, 5)
    ),
    "fps-start": Study(
        "FPS + min-dist from each of many first picks",
        _sweep("fps", "start", dict.fromkeys(range(STARTS)), "start"),
        plot="histogram",
    ),
    "dispersion": Study("how far apart features lie, and how close WARM's tokens", [_WARM], "dispersion", "measures"),
    "alignment": Study(
        "WARM's seven alignments, with the query-to-key distance",
        [
            _PLAIN,
            *(_aligned(name, False, score) for name, score in (("centre", 14.2), ("standardise", 14.2))),
            _aligned("whiten", False, 10.8),
            *(_aligned(name, True, score) for name, score in (("centre", 57.2), ("standardise", 57.6))),
            _WARM,
        ],
        "distance",
    ),
    "attention": Study("entropy and diversity of the attention", [_PLAIN, _WARM], "attention", "measures"),
    "attention-maps": Study("where tokens look, on the cloud", [_PLAIN, _WARM], plot="attention_maps"),
    "embedding": Study("tokens, prototypes and features in two dimensions", [_PLAIN, _WARM], plot="embedding"),
    "training": Study("loss and gradient norm over training", [_PLAIN, _WARM], plot="curves"),
    "tokens": Study(
        "the number of tokens", _sweep("warm", "tokens", dict.fromkeys((1, 10, 25, 50, 100, 200)), "tokens")
    ),
    "qge-parts": Study(
        "BPA and HR, alone and together", [_ATTMPTI, _bpa("with BPA", 71.4), _hr("with HR", 69.5), _QGE]
    ),
    "bpa-parts": Study(
        "BPA without each of its parts, and on the foreground too",
        [
            _bpa("BPA", 71.4),
            _bpa("without the query", 68.8, bpa_design="no-query"),
            _bpa("without the gate", 61.2, bpa_design="no-gate"),
            _bpa("without the rectifier", 69.4, bpa_design="no-rectifier"),
            _bpa("on the foreground too", 63.4, bpa_foreground=True),
        ],
    ),
    "bpa-designs": Study(
        "other designs in the place of BPA's gate",
        [
            _bpa(design, score, bpa_design=design)
            for design, score in {
                "gated": 71.4,
                "attention": 58.7,
                "mlp": 47.5,
                "difference": 63.7,
                "projection": 48.1,
            }.items()
        ],
    ),
    "hr-distance": Study(
        "HR by KL, L1 and L2",
        [_hr("KL", 69.5), _hr("L1", 67.9, hr_distance="l1"), _hr("L2", 68.2, hr_distance="l2")],
    ),
    "hr-weight": Study(
        "the weight of HR's divergence",
        _sweep("attmpti-qge", "weight", {0.1: 73.0, 1: 74.3, 10: 74.3, 20: 68.8}, "hr_weight"),
    ),
    "temperature": Study(
        "HR's temperature",
        _sweep(
            "attmpti-qge",
            "temperature",
            {0.1: 67.2, 0.5: 69.5, 1: 69.5, 5: 65.2},
            "student_temperature",
            "teacher_temperature",
            bpa=False,
        ),
    ),
    "cosine-scale": Study(
        "the factor on ProtoNet's cosine", _sweep("protonet", "scale", {1: 62.6, 5: 64.9, 15: 66.2, 30: 64.9}, "scale")
    ),
    "oracle": Study("prototypes from the query's true labels", [_ATTMPTI], "oracle", "measures"),
    "errors": Study(
        "false positives against false negatives",
        [_ATTMPTI, _QGE._replace(label="with QGE")],
        "errors",
        "measures",
        ways=(2,),
    ),
}
