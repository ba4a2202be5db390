"""What a field's name means, and names for the fields that we add."""

import re
from collections.abc import Collection

AXES, CHANNELS = ("x", "y", "z"), ("red", "green", "blue")
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937}

_SPELLINGS = {
    "x": "x easting east posx positionx pointx xcoord coordx xcoordinate lon long longitude",
    "y": "y northing north posy positiony pointy ycoord coordy ycoordinate lat latitude",
    "z": "z elevation elev height altitude alt posz positionz pointz zcoord coordz zcoordinate",
    "red": "r red rf diffusered colorr colourr",
    "green": "g green gf diffusegreen colorg colourg",
    "blue": "b blue bf diffuseblue colorb colourb",
    "rgb": "rgb rgba",
    "intensity": "i intensity reflectance reflectivity remission",
    "return number": "returnnumber returnnum return",
    "number of returns": "numberofreturns numreturns",
    "label": "label labels labelid class classes classid classlabel classification category semantic semanticlabel "
    "semanticclass semclass",
    "confidence": "confidence",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_BRACKETS = re.compile(r"[(\[](.*?)[)\]]")


def plain(name: str) -> str:
    """Return a name without its case, its punctuation, a unit in brackets and CloudCompare's prefix."""
    return re.sub(r"[\W_]", "", _BRACKETS.sub("", name).strip().lower().removeprefix("scalar_"))


def role(name: str) -> str | None:
    """Return what a field of this name holds, if it is something that we use."""
    return _ROLES.get(plain(name))


def with_role(names: Collection[str], wanted: str) -> list[str]:
    """Return the names that have a role. Beside the role's own name, a looser one (height beside z) has none."""
    found = [name for name in names if role(name) == wanted]
    exact = [name for name in found if plain(name) == plain(wanted)]
    return found if wanted == "label" else exact or found


def stated_unit(name: str) -> float | None:
    """Return the metres per unit that a name such as "X (ft)" states."""
    match = _BRACKETS.search(name)
    return METRES.get(match[1].strip().lower()) if match else None


def unused(name: str, taken: Collection[str]) -> str:
    """Return `name`, with a number added if it is taken."""
    lowered = {other.lower() for other in taken}
    candidates = (name if count == 1 else f"{name}_{count}" for count in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate.lower() not in lowered)


def with_results(names: Collection[str]) -> list[str]:
    """Return the names with those of a label and a confidence added; a field called so already becomes original_*."""
    prefix = "scalar_" if any(name.startswith("scalar_") for name in names) else ""
    result = list(names)
    for index, name in enumerate(result):
        if plain(name) in ("label", "confidence"):
            result[index] = unused(f"{prefix}original_{plain(name)}", result)
    return [*result, f"{prefix}label", f"{prefix}confidence"]
