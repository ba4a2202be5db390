"""`fastproto segment`."""

import argparse
from pathlib import Path
from typing import Any

from fastproto.driver.cli import options

SUMMARY = "label every point of a scan, from labelled scans or from a few labels in it"
EXAMPLE = "site.laz --support example.laz --output labelled.laz --preview labelled.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "query", type=Path, metavar="SCAN", help="LAS, LAZ, COPC, PLY, PCD, .npy or text; up to 100 million points"
    )
    parser.add_argument(
        "--support",
        type=Path,
        nargs="+",
        action="extend",
        metavar="SCAN",
        help="labelled scans to learn from (default: learn from the labelled points of SCAN, and keep them)",
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="SCAN with label and confidence, in any format"
    )
    parser.add_argument("--preview", type=Path, metavar="FILE.png", help="draw the result, with a legend")
    parser.add_argument(
        "--truth",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="print each class's IoU against the same points with true labels (default: those of SCAN)",
    )
    parser.add_argument(
        "--classes",
        type=options.class_names,
        metavar="ID=NAME,...",
        help="names for the table and the legend: 2=ground,6=roof",
    )
    group = parser.add_argument_group("reading")
    group.add_argument("--label-field", metavar="NAME", help="where the labels are (default: the evident field)")
    group.add_argument(
        "--unlabelled",
        type=options.label_list,
        metavar="ID,...",
        help="labels that mean none (default: -1; in LAS 0, and 1 too among SCAN's own)",
    )
    group.add_argument(
        "--columns", type=options.name_list, metavar="NAME,...", help="of files without a header: x,y,z,intensity,label"
    )
    group.add_argument(
        "--scale",
        type=options.at_least(1e-9, float),
        nargs="+",
        metavar="X",
        help="metres per unit: one for all, or for SCAN and then each support (default: the files' own)",
    )
    group.add_argument("--up", choices=("x", "y", "z"), help="the vertical axis (default: z)")
    group = parser.add_argument_group("model")
    group.add_argument(
        "--cell",
        type=options.at_least(1e-9, float),
        metavar="X",
        help="the finest detail, in metres if the unit is known, else in SCAN's (default: chosen from the data)",
    )
    group.add_argument(
        "--checkpoint", type=Path, metavar="RUN|FILE", help="a trained encoder and method (default: none is needed)"
    )
    options.add_device(group)


def run(**arguments: Any) -> None:
    from fastproto.driver.segmenting import segment

    segment(**arguments, verbose=True, together=True)
