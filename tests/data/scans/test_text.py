import numpy as np
import pytest

from fastproto.data.scans import read_scan

NAMES = ["X", "Y", "Z", "R", "G", "B", "Classification"]


def text(cloud, separator=" ", *, head="", names=None, end="\n", decimal=".", quote="", tail=""):
    rows = [
        [f"{value:.3f}".replace(".", decimal) for value in row[:3]] + [f"{value:.0f}" for value in row[3:]]
        for row in cloud
    ]
    lines = [separator.join(quote + cell + quote for cell in row) for row in [*([names] if names else []), *rows]]
    return head + "".join(line + end for line in lines) + tail


STYLES = {
    "spaces": {},
    "aligned": {"separator": "   ", "end": " \n"},
    "commas": {"separator": ","},
    "commas and spaces": {"separator": ", ", "names": NAMES},
    "semicolons": {"separator": ";"},
    "decimal commas": {"separator": ";", "decimal": ",", "names": NAMES},
    "decimal commas and spaces": {"decimal": ","},
    "quoted decimal commas": {"separator": ",", "decimal": ",", "quote": '"', "names": NAMES},
    "tabs": {"separator": "\t", "names": ["Easting (m)", "Northing (m)", "Elevation (m)", *NAMES[3:]]},
    "windows": {"separator": ",", "head": "\ufeff", "end": "\r\n"},
    "old mac": {"end": "\r", "names": NAMES},
    "title": {"head": "Survey of 12 May 2024, tile 3 of 4\n\n"},
    "numeric title": {"separator": ",", "head": "Tile 1 2 3,,,,,,\n,,,,,,\n", "names": NAMES, "tail": ",,,,,,\n\n"},
    "cloudcompare": {"separator": ",", "head": "//" + ",".join(NAMES) + "\n60\n"},
    "comments": {"head": "# 1 2 3\n# x y z r g b label\n", "tail": "# end\n"},
    "closing separators": {"separator": ";", "end": ";\n", "names": NAMES},
}


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_same_cloud_and_keeps_its_lines(tmp_path, cloud, rewrite, style):
    content = text(cloud, **STYLES[style])
    (tmp_path / "a.txt").write_bytes(content.encode())
    scan = read_scan(tmp_path / "a.txt")
    np.testing.assert_array_equal(np.c_[scan.xyz, scan.colour(), scan.labels().values], cloud)
    path, labels = rewrite(scan, "out.txt")
    written = path.read_bytes().decode()
    for before, after in zip(content.splitlines(), written.splitlines(), strict=True):
        assert after.startswith(before.rstrip("; ").removesuffix("label"))
    assert written.count("\r") == content.count("\r")
    again = read_scan(path, columns=[*NAMES[:6], "earlier", "label", "confidence"])
    np.testing.assert_array_equal(np.c_[again.xyz, *again.fields.values()], np.c_[cloud, labels, [0.5] * 60])


def test_words_and_empty_labels_survive(tmp_path, rewrite):
    (tmp_path / "a.csv").write_text('id,x,y,z,note,label\nP1,1,2,3,"oak, old",4\nP2,2,3,4,,\nP3,3,4,5,007,n/a\n')
    scan = read_scan(tmp_path / "a.csv")
    assert scan.labels().known.tolist() == [True, False, False]
    assert rewrite(scan, "out.csv")[0].read_text().splitlines()[:3] == [
        "id,x,y,z,note,original_label,label,confidence",
        'P1,1,2,3,"oak, old",4,3,0.500',
        "P2,2,3,4,,,4,0.500",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2 3\n4 5 6\n7 8", "line 3 has 2 columns"),
        ("x,y,z\n1,2,3\n4,five,6\n", "line 3: y must be a number"),
        ("x,y,z\n1,two,3\n4,5,6\n7,8,9\n", "line 2: y must be a number"),
        ("1,two,3,4\n4,5,6,4\n7,8,9,4\n", "line 1: y must be a number"),
        ("x,y,z,label\n1,2,3,wall\n4,5,6,door\n", "label must be a number"),
        ("x,y,z,label\n1,2,3,0.5\n", "whole numbers"),
        ("x,y,z,class,label\n1,2,3,1,2\n", "--label-field"),
        ("a,b,c\n1,2,3\n", "--columns"),
        ("1 2 3 0.25\n", "does not look like labels"),
        ("x,y,z\n", "no points"),
    ],
)
def test_what_is_damaged_or_ambiguous_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_scan(tmp_path / "a.txt").labels()


@pytest.mark.parametrize(
    "content",
    [
        'x,y,z\n-,-,-\n"870,018.5","6,617,005.25",3.5\n#DIV/0!,2,3\n',
        "x;y;z\n870.018,5;6.617.005,25;3,5\n#N/A;2;3\n",
        "x;y;z\nm;m;m\n870\xa0018,5;6 617 005,25;3,5\n# a note\n;2;3\n",
    ],
)
def test_a_spreadsheets_thousands_errors_and_row_of_units_are_understood(tmp_path, content):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.csv").xyz, [[870018.5, 6617005.25, 3.5], [np.nan, 2, 3]])
