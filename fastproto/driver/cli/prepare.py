"""`fastproto prepare`."""

import argparse
from pathlib import Path
from typing import Any

from fastproto.data.datasets import DATASETS, SCANS
from fastproto.driver.cli import options

SUMMARY = "turn raw S3DIS, raw ScanNet or your own labelled scans into a data folder"
EXAMPLE = "s3dis Stanford3dDataset_v1.2_Aligned_Version S3DIS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", choices=[*DATASETS, SCANS], help="what SOURCE holds")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="the unpacked download, or a folder of scans")
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="the folder to make; a second call finishes or updates it"
    )
    parser.add_argument(
        "--workers", type=options.at_least(1), metavar="N", help="processes (default: one a core, up to 8)"
    )
    parser.add_argument_group("scannet").add_argument(
        "--label-table", type=Path, metavar="FILE", help="scannetv2-labels.combined.tsv (default: in or beside SOURCE)"
    )
    group = parser.add_argument_group("scans")
    group.add_argument(
        "--classes",
        type=options.class_names,
        metavar="ID=NAME,...",
        help="such as 3=pipe,7=valve; a name without ID follows the one before, from 0 (default: the labels found)",
    )
    group.add_argument(
        "--fold",
        dest="folds",
        action="append",
        type=options.name_list,
        metavar="NAME,...",
        help="the test classes of one fold; repeatable. Given once, the other classes form fold 1 "
        "(default: two folds that take the classes in turn)",
    )
    group.add_argument("--label-field", metavar="NAME", help="where the labels are (default: the evident field)")
    group.add_argument(
        "--columns", type=options.name_list, metavar="NAME,...", help="of files without a header: x,y,z,r,g,b,label"
    )
    group.add_argument(
        "--unlabelled", type=options.label_list, metavar="ID,...", help="labels that mean none (default: -1)"
    )
    group.add_argument(
        "--scale", type=options.at_least(1e-9, float), metavar="X", help="metres per unit (default: the file's, else 1)"
    )


def run(**arguments: Any) -> None:
    from fastproto.driver.prepare import prepare

    prepare(**arguments)
