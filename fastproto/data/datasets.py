"""The benchmarks' classes, folds and protocol names."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

PROTOCOLS = {"uniform": 2048, "corrected": 20_480, "classic": 2048}  # with their points per cloud
SCANS = "scans"  # the data set of a user's own rooms, whose folder gives its classes and folds


class Dataset(NamedTuple):
    """Class names in id order, and for each fold its test classes in the order that they are tested."""

    name: str
    class_names: tuple[str, ...]
    folds: tuple[tuple[int, ...], ...]

    def test_classes(self, fold: int) -> tuple[int, ...]:
        if not 0 <= fold < len(self.folds):
            raise ValueError(f"{self.name} has folds 0 to {len(self.folds) - 1}, not {fold}")
        return self.folds[fold]

    def base_classes(self, fold: int) -> tuple[int, ...]:
        """Return the classes that may be trained on, by rising id: the test classes of the other folds."""
        return tuple(sorted(set().union(*self.folds) - set(self.test_classes(fold))))

    def names(self, classes: Iterable[int]) -> list[str]:
        return [self.class_names[index] for index in classes]


S3DIS = Dataset(
    "s3dis",
    (
        *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
        *("table", "chair", "sofa", "bookcase", "board", "clutter"),
    ),
    ((3, 11, 10, 0, 8, 4), (6, 1, 9, 7, 2, 5)),
)

# AttMPTI's ids, which are not those of ScanNet's own benchmark. "refridgerator" is the data set's spelling.
SCANNET = Dataset(
    "scannet",
    (
        *("unannotated", "wall", "floor", "chair", "table", "desk", "bed", "bookshelf", "sofa", "sink", "bathtub"),
        *("toilet", "curtain", "counter", "door", "window", "shower curtain", "refridgerator", "picture", "cabinet"),
        "otherfurniture",
    ),
    ((10, 6, 7, 19, 3, 13, 12, 5, 14, 2), (20, 18, 17, 16, 9, 8, 4, 11, 1, 15)),
)

DATASETS = {dataset.name: dataset for dataset in (S3DIS, SCANNET)}
SYNONYMS = {"bookshelf": "bookcase", "refridgerator": "refrigerator"}


def own_dataset(names: Sequence[str], folds: Sequence[Sequence[str]]) -> Dataset:
    """Return a user's data set. With one fold given the other classes form a second, and with none they alternate."""
    ids = {_plain(name): index for index, name in enumerate(names)}
    if len(ids) < len(names):
        raise ValueError(f"the classes need distinct names, not {', '.join(names)}")
    if unknown := [name for fold in folds for name in fold if _plain(name) not in ids]:
        raise ValueError(f"--fold names {unknown[0]}, but the classes are {', '.join(names)}")
    tests = [tuple(ids[_plain(name)] for name in fold) for fold in folds] or [tuple(range(0, len(names), 2))]
    if len(tests) == 1:
        tests.append(tuple(index for index in range(len(names)) if index not in tests[0]))
    listed = [index for fold in tests for index in fold]
    if twice := [names[index] for index in listed if listed.count(index) > 1]:
        raise ValueError(f"--fold names {twice[0]} twice; a class is tested in one fold only")
    if not all(tests):
        raise ValueError(f"each fold needs a class to test and another to train on; the classes are {list(names)}")
    return Dataset(SCANS, tuple(names), tuple(tests))


def shared_classes(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return those of `names` that are also in `others`, which may come from another data set."""
    known = set(map(_plain, others))
    return [name for name in names if _plain(name) in known]


def _plain(name: str) -> str:
    name = name.casefold().replace("_", " ")
    return SYNONYMS.get(name, name)
