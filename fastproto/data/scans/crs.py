"""The units that a coordinate system implies."""

from collections.abc import Mapping

import numpy as np
import pyproj

from fastproto.data.scans.scan import CRS, Scan

# GeoTIFF keys
_MODEL, _HORIZONTAL_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 1024, 3076, 4096, 4099
_PROJECTED, _GEOGRAPHIC = 1, 2


def adopt_wkt(scan: Scan, text: str) -> None:
    """Give a scan the coordinate system that a text names, and its units. Heights follow x unless it says more."""
    scan.extras.add(CRS)
    try:
        crs = pyproj.CRS(text)
    except pyproj.exceptions.CRSError:
        return
    scan.crs, scan.degrees = crs.to_wkt(), crs.is_geographic
    if (factors := [axis.unit_conversion_factor for axis in crs.axis_info]) and not crs.is_geographic:
        scan.units = np.array([factors[0], factors[0], factors[-1]])


def adopt_geo_keys(scan: Scan, keys: Mapping[int, int]) -> None:
    """Apply the GeoTIFF keys that give units apart from the horizontal system's code."""
    scan.extras.add(CRS)
    if keys.get(_MODEL) in (_PROJECTED, _GEOGRAPHIC):
        scan.degrees = keys[_MODEL] == _GEOGRAPHIC
    factors = {int(unit.code): unit.conv_factor for unit in pyproj.get_units_map("EPSG", "linear").values()}
    if (across := factors.get(keys.get(_HORIZONTAL_UNIT, 0))) is not None:
        scan.units = np.full(3, across)
    up = factors.get(keys.get(_VERTICAL_UNIT, 0))
    if up is None and str(keys.get(_VERTICAL_SYSTEM)) in pyproj.get_codes("EPSG", "VERTICAL_CRS"):
        up = pyproj.CRS.from_epsg(keys[_VERTICAL_SYSTEM]).axis_info[0].unit_conversion_factor
    if up is not None and scan.units is not None:
        scan.units[2] = up
