"""Preparing the next items in the background, while the caller works on the present one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def ahead(
    load: Callable[[Key], Item], keys: Iterable[Key], workers: int, depth: int = 0
) -> Generator[Item, None, None]:
    """Yield `load(key)` in the order of the keys, with at least `depth` items under way.

    The workers are threads: reading, sorting and drawing run outside the interpreter's lock, and no cloud is copied
    between processes.
    """
    if not workers:
        yield from map(load, keys)
        return
    pool, pending = ThreadPoolExecutor(workers), deque[Future[Item]]()
    try:
        for key in keys:
            pending.append(pool.submit(load, key))
            if len(pending) > depth + 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
