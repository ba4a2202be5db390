"""One form of error for every file that cannot be parsed."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten


@contextmanager
def parsing(path: object, problem: str) -> Iterator[None]:
    """Raise "`path` `problem`: cause" for whatever fails inside. A parser can meet damage with any type of error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) and " " not in str(error) else str(error)
        raise ValueError(f"{path} {problem}: {shorten(cause, 200) or type(error).__name__}") from error
