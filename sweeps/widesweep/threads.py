"""One BLAS thread for every point: sums then round the same way on any number of cores."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock = threading.Lock()
_users = 0
_restore = ExitStack()


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  # SciPy brings a second BLAS, which must be loaded to be found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit holds for the whole process, so it is lifted when the last thread leaves."""
    global _users
    with _lock:
        if _users == 0:
            _restore.enter_context(_controller().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _restore.close()
