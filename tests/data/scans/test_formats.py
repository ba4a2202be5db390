import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from pypcd4 import Encoding, PointCloud

from fastproto.data.scans import MAX_POINTS, convert_scan, read_scan
from fastproto.data.scans.array import ArrayScan
from tests.scans import assert_nothing_lost, write_las


@pytest.mark.parametrize(("name", "layout"), [("a.las", 3), ("a.laz", 3), ("a.LAS", 7), ("a.laz", 8)])
def test_las_keeps_every_dimension_and_moves_the_earlier_classes(tmp_path, cloud, rewrite, name, layout):
    write_las(tmp_path / name, cloud, layout=layout, crs="EPSG:2154", synthetic=np.arange(60) % 2, gps_time=cloud[:, 0])
    scan = read_scan(tmp_path / name)
    np.testing.assert_allclose(scan.xyz, cloud[:, :3], rtol=0, atol=1e-8)
    np.testing.assert_array_equal(scan.colour(), cloud[:, 3:6])
    path, labels = rewrite(scan, f"out{name}")
    assert_nothing_lost(scan, read_scan(path), labels)
    written = laspy.read(path)
    assert written.header.are_points_compressed == name.endswith("z")
    assert written.header.parse_crs().to_epsg() == 2154
    assert (written.confidence == 0.5).all()
    again = laspy.read(rewrite(read_scan(path), "again.las")[0])
    np.testing.assert_array_equal(again.original_classification, cloud[:, 6])
    np.testing.assert_array_equal(again.original_classification_2, labels)


def test_copc_records_go_and_other_records_stay(tmp_path, cloud, rewrite):
    data = write_las(tmp_path / "a.laz", cloud)
    data.vlrs.insert(0, laspy.VLR("copc", 1, record_data=bytes(160)))
    data.evlrs = VLRList([laspy.VLR("copc", 1000, record_data=bytes(32)), laspy.VLR("survey", 7, record_data=b"kept")])
    data.write(tmp_path / "a.copc.laz")
    written = laspy.read(rewrite(read_scan(tmp_path / "a.copc.laz"), "out.laz")[0])
    assert [(record.user_id, record.record_data) for record in written.evlrs] == [("survey", b"kept")]
    assert "copc" not in [record.user_id for record in written.vlrs]


def test_las_conventions_for_unlabelled_noise_and_withheld_points(tmp_path, cloud):
    cloud[:6, 6] = 0, 1, 2, 7, 18, 2
    write_las(tmp_path / "a.las", cloud, withheld=np.arange(60) == 5)
    scan = read_scan(tmp_path / "a.las")
    assert scan.labels().known[:6].tolist() == [False, True, True, False, False, False]
    assert scan.labels(own=True).known[:3].tolist() == [False, False, True]
    assert scan.labels(unlabelled=[2], own=True).known[:3].tolist() == [False, True, False]
    assert np.flatnonzero(scan.set_aside()).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("crs", "layout", "units"),
    [("EPSG:2992", 3, [0.3048] * 3), ("EPSG:2992+5703", 7, [0.3048, 0.3048, 1]), ("EPSG:2154", 7, [1] * 3)],
)
def test_units_follow_the_coordinate_system_also_into_ply(tmp_path, cloud, rewrite, crs, layout, units):
    write_las(tmp_path / "a.las", cloud, layout=layout, crs=crs)
    scan = read_scan(tmp_path / "a.las")
    assert scan.units.tolist() == read_scan(rewrite(scan, "out.ply")[0]).units.tolist() == units
    with pytest.raises(ValueError, match="could not hold the coordinate system"):
        convert_scan(scan, tmp_path / "out.csv")


@pytest.mark.parametrize(("layout", "label"), [(3, 32), (7, 256), (7, 0), (7, -4)])
def test_a_label_that_las_cannot_hold_is_refused(tmp_path, cloud, layout, label):
    write_las(tmp_path / "a.las", cloud, layout=layout)
    with pytest.raises(ValueError, match=f"cannot hold the label {label}"):
        read_scan(tmp_path / "a.las").check_labels(np.array([2, label]), tmp_path / "out.las")


def mesh(encoding, *, lists):
    """A camera, three vertices and two faces of different sizes. Returns the header and the three bodies."""
    header = (
        f"ply\nformat {encoding} 1.0\ncomment caf\xe9\nelement camera 1\nproperty float focus\nelement vertex 3\n"
        "property double x\nproperty double y\nproperty double z\n"
        + ("property list uchar short views\n" if lists else "")
        + "property float scalar_Label\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
    )

    def record(layout, *values):
        if encoding == "ascii":
            return " ".join(map(str, values)).encode() + b"\n"
        return struct.pack((">" if "big" in encoding else "<") + layout, *values)

    vertices = [
        record("ddd" + (f"B{n}h" if lists else "") + "f", 6617000.001 + n, 2, 3, *([n, *[9] * n] if lists else []), n)
        for n in range(3)
    ]
    faces = record("B3i", 3, 0, 1, 2) + record("B4i", 4, 0, 1, 2, 0)
    return header.encode("latin-1"), record("f", 1.5), b"".join(vertices), faces


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_keeps_comments_lists_and_other_elements(tmp_path, rewrite, encoding, lists):
    header, camera, _, faces = parts = mesh(encoding, lists=lists)
    (tmp_path / "a.ply").write_bytes(b"".join(parts))
    scan = read_scan(tmp_path / "a.ply")
    assert scan.xyz[:, 0].tolist() == [6617000.001 + n for n in range(3)]
    assert scan.labels().values.tolist() == [0, 1, 2]
    path, labels = rewrite(scan, "out.ply")
    added = b"scalar_original_label\nproperty int scalar_label\nproperty float scalar_confidence"
    assert path.read_bytes().startswith(header.replace(b"scalar_Label", added) + camera)
    assert path.read_bytes().endswith(faces)
    after = read_scan(path)
    np.testing.assert_array_equal(after.xyz, scan.xyz)
    assert [values.tolist() for values in after.fields.values()] == [[0, 1, 2], labels.tolist(), [0.5] * 3]
    with pytest.raises(ValueError, match="could not hold the camera elements and the face elements"):
        convert_scan(scan, tmp_path / "out.las")


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_a_ply_cut_anywhere_is_refused(tmp_path, encoding):
    whole = b"".join(mesh(encoding, lists=False))
    for size in range(4, len(whole) - 1):
        (tmp_path / "a.ply").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"truncated|not valid in a PLY header"):
            read_scan(tmp_path / "a.ply")


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_keeps_its_rows_viewpoint_and_nan_points(tmp_path, cloud, rewrite, encoding):
    cloud[3, :3] = np.nan
    packed = cloud[:, 3:6].astype(np.uint32) @ np.array([65536, 256, 1], np.uint32)
    made = PointCloud.from_points(
        [*cloud.T[:3], packed, cloud[:, 6]], ["x", "y", "z", "rgb", "label"], ["f8"] * 3 + ["u4"] * 2
    )
    made.metadata = made.metadata.derive(width=10, height=6, viewpoint=(1.0, 2.0, 3.0, 1.0, 0.0, 0.0, 0.0))
    made.save(tmp_path / "a.pcd", encoding)
    scan = read_scan(tmp_path / "a.pcd")
    np.testing.assert_array_equal(scan.colour(), cloud[:, 3:6])
    path, labels = rewrite(scan, "out.pcd")
    assert_nothing_lost(scan, read_scan(path), labels)
    metadata = PointCloud.from_path(path).metadata
    assert (metadata.height, metadata.viewpoint[:3]) == (6, (1, 2, 3))


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".csv", ".npy"])
def test_conversion_keeps_the_cloud_and_a_cut_file_is_refused(cloud, rewrite, suffix):
    path, labels = rewrite(ArrayScan("cloud", cloud), f"out{suffix}")
    after = read_scan(path)
    np.testing.assert_allclose(after.xyz, cloud[:, :3], rtol=0, atol=2e-9 if ".la" in suffix else 0)
    np.testing.assert_array_equal(after.colour(), cloud[:, 3:6])
    np.testing.assert_array_equal(after.labels().values, labels)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="truncated"):
        read_scan(path)


def test_too_many_points_are_refused_from_the_header(tmp_path):
    header = b"".join(mesh("binary_little_endian", lists=False)[:1])
    (tmp_path / "a.ply").write_bytes(header.replace(b"vertex 3", b"vertex %d" % (MAX_POINTS + 1)))
    with pytest.raises(ValueError, match="the limit is"):
        read_scan(tmp_path / "a.ply")


@pytest.mark.parametrize("scale", [1, 256, 257, 1 / 255])
def test_colour_is_the_same_at_any_depth(cloud, scale):
    expected = cloud[:, 3:6].copy()
    cloud[:, 3:6] *= scale
    np.testing.assert_array_equal(ArrayScan("cloud", cloud.astype(np.float32)).colour(), expected)


def test_unnamed_columns_are_read_only_where_one_meaning_fits():
    rng = np.random.default_rng(0)
    xyz, intensity = rng.random((20_000, 3)) * [1, 1, 0.01], rng.integers(0, 256, 20_000)
    stripes, normals = xyz[:, 0] // 0.02, xyz - 0.5
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    assert list(ArrayScan("a", np.c_[xyz, stripes]).fields) == ["label"]
    assert ArrayScan("a", np.c_[xyz, normals]).colour() is None
    for extra in ([intensity], [xyz[:, 0]], [intensity, stripes], [intensity, intensity % 3, intensity % 5]):
        with pytest.raises(ValueError, match="--columns"):
            ArrayScan("a", np.column_stack([xyz, *extra]))
    assert list(ArrayScan("a", np.c_[xyz, intensity], ["x", "y", "z", "intensity", "label"]).fields) == ["intensity"]


@pytest.mark.realdata
def test_published_samples_come_back_whole(real_data, rewrite):
    paths = [*(real_data / "formats").iterdir(), *(real_data / "lidar").iterdir(), *real_data.glob("scannet/*/*/*.ply")]
    assert paths
    for source in paths:
        scan = read_scan(source)
        path, labels = rewrite(scan, source.name)
        assert_nothing_lost(scan, read_scan(path), labels)
