"""Bringing scans to one unit of length."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from fastproto.data.scans import Scan
from fastproto.encoders.geometric import choose_cell

APART = 30  # scans whose scales differ by more than this factor are taken to be in different units
NEEDLE = 100  # a height this many times the width means that the width is in degrees


def refuse_degrees(scan: Scan, axes: np.ndarray) -> None:
    """Raise if x and y can be angles, and either the file says that they are or they can hardly be lengths."""
    xyz = scan.xyz[:: max(1, len(scan) // 10_000)]
    if scan.units is not None or not len(xyz := xyz[np.isfinite(xyz).all(axis=1)][:, axes]):
        return
    ends = np.quantile(xyz, [0.02, 0.98], axis=0)
    (*widths, height), (latitude, longitude) = ends[1] - ends[0], np.sort(np.abs(ends[:, :2]).max(axis=0))
    needle = len(xyz) > 100 and longitude > 1 and 0 < max(widths) < min(1, height / NEEDLE)
    if latitude <= 90 and longitude <= 360 and (scan.degrees or needle):
        verb = "has" if scan.degrees else "seems to have"
        raise ValueError(f"{scan.name} {verb} x and y in degrees; project it to metres or feet first")


def find_scales(
    scans: Sequence[tuple[str, np.ndarray, np.ndarray | None]], given: Sequence[float] | None
) -> tuple[list[np.ndarray], str, list[str]]:
    """Return a factor (3,) for each scan's axes, the unit that they lead to, and notes on what was inferred.

    A scan comes as its name, its points, and the metres per unit that its file states. One that states none is matched
    to the first that does, or else to the first of all.
    """
    if given is not None:
        if len(given) not in (1, len(scans)) or not all(0 < scale < math.inf for scale in given):
            raise ValueError(
                f"--scale takes one number above 0, or one for each of the {len(scans)} scans, not {given}"
            )
        return [np.full(3, scale) for scale in np.broadcast_to(given, len(scans))], "m", []
    stated = [units for *_, units in scans if units is not None]
    lead = next((index for index, (*_, units) in enumerate(scans) if units is not None), 0)
    factors, notes = [np.ones(3) if units is None else units for *_, units in scans], []
    unknown = [index for index, (*_, units) in enumerate(scans) if units is None and index != lead]
    wanted = _cell(scans[lead][1], factors[lead]) if unknown else 0
    for index in unknown:
        name, xyz, _ = scans[index]
        ratio = wanted / _cell(xyz, factors[index])
        if not 1 / APART < ratio < APART:
            power = round(math.log10(ratio))
            factors[index] = np.full(3, 10.0 ** int(math.copysign(min(max(abs(power), 2), 3), power)))
        elif abs(math.log(ratio / factors[lead][0])) < abs(math.log(ratio)):
            factors[index] = factors[lead]
        if (factors[index] != 1).any():
            notes.append(
                f"{name} states no unit, and is scaled by {factors[index][0]:.4g} to match {scans[lead][0]}; "
                "--scale sets it"
            )
    return factors, "m" if stated else "units", notes


def _cell(xyz: np.ndarray, factors: np.ndarray) -> float:
    return choose_cell(torch.from_numpy(xyz * factors.astype(np.float32)))
