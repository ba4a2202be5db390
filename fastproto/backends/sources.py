"""The fingerprint that ties a built extension to its sources. setup.py runs this file, so it needs no torch."""

import hashlib
from pathlib import Path

SUFFIXES = (".cpp", ".h", ".cu", ".cuh")


def source_digest(csrc: Path) -> str:
    """Return a hash of the names and contents of the native sources."""
    digest = hashlib.sha256()
    for path in sorted(path for path in csrc.rglob("[!.]*") if path.suffix in SUFFIXES):
        digest.update(path.relative_to(csrc).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
