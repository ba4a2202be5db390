"""An encoder with no weights: shape, height and colour at scales that double from one chosen for the scan.

Lengths are in cells of the finest grid, and z is up. The coarse levels are computed once for a whole scan, so that a
tile's features do not depend on where the tile ends.
"""

from fastproto.encoders.geometric.encoder import GeometricEncoder, Patch
from fastproto.encoders.geometric.grid import choose_cell

__all__ = ["GeometricEncoder", "Patch", "choose_cell"]
