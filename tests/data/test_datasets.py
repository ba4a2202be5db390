import pytest

from fastproto.data.datasets import DATASETS, S3DIS, SCANNET, shared_classes


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_folds_split_the_target_classes_alphabetically(dataset):
    targets = sorted(set(dataset.class_names) - {"clutter", "unannotated"})
    assert dataset.names(dataset.test_classes(0) + dataset.test_classes(1)) == targets
    assert len(dataset.test_classes(0)) == len(dataset.test_classes(1))
    for fold in (0, 1):
        assert list(dataset.base_classes(fold)) == sorted(dataset.test_classes(1 - fold))


def test_unknown_fold_is_refused():
    with pytest.raises(ValueError, match="folds 0 to 1, not -1"):
        S3DIS.test_classes(-1)


def test_classes_are_matched_across_data_sets():
    shared = shared_classes(S3DIS.names(S3DIS.test_classes(0)), SCANNET.names(SCANNET.base_classes(1)))
    assert shared == ["bookcase", "chair"]
