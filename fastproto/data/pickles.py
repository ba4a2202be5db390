"""Other tools' PyTorch files, read so that no code in them can run."""

import io
import re
import threading
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

# The releases save NumPy scalars and arrays, whose constructors NumPy 2 has moved.
_CONSTRUCTORS: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
_ALLOWED: list[Any] = [
    *_CONSTRUCTORS,
    *((function, f"numpy.core.multiarray.{function.__name__}") for function in _CONSTRUCTORS),
    *(np.ndarray, np.dtype, np.dtypes.Float64DType, np.dtypes.Int64DType, np.dtypes.Int32DType),
]
_LOADING = threading.Lock()  # the list of allowed names is the whole process's


def load_plain(path: str | Path, data: bytes) -> Any:
    """Return the tensors, NumPy values and plain containers in `data`, the content of the file `path`."""
    try:
        # torch.load does not compare an archive's checksums, and would return damaged values.
        if data.startswith(b"PK") and (member := zipfile.ZipFile(io.BytesIO(data)).testzip()):
            raise zipfile.BadZipFile(f"wrong checksum of {member}")
        with _LOADING, torch.serialization.safe_globals(_ALLOWED):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can fail with any type
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"{path} holds {refused[1]}, and only plain weights are read from other tools") from error
        reason = f" ({error})" if isinstance(error, zipfile.BadZipFile) else ""
        raise ValueError(f"{path} is damaged, cut short or not a PyTorch checkpoint{reason}") from error
