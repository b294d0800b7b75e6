"""Numba compilation with a cache that is safe to share.

Numba's own cache misses edits to a callee in another file, raises if no folder is writable, and
lets two processes claim one file for different signatures. So the folder is keyed on all compiled
sources, caching is optional, and one process compiles at a time while the others wait and load.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning, because
# divergence is detected by them.
_OPTIONS = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_LOCK_TIMEOUT_SECONDS = 300


def _cache_folder() -> Path | None:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source = path.read_bytes()
        if b"widesweep_pipeline.compilation import" in source:
            digest.update(source)
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
        folder = Path(root or Path.home() / ".cache") / "widesweep" / digest.hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return None
    return folder


_FOLDER = _cache_folder()
_LOCK = FileLock(_FOLDER / "lock", timeout=_LOCK_TIMEOUT_SECONDS) if _FOLDER else None


def compiled(function: Function) -> Function:
    """A loop that only Python calls. It compiles on first use, and is kept for later runs."""
    return cast(Function, _cached(numba.njit(**_OPTIONS)(function)))


def inlined(function: Function) -> Function:
    """As `compiled`, for whatever compiled code calls.

    Inlining lets the caller vectorise, and keeps its numbers fixed. A real call would go to one of
    several copies, which round differently, depending on what the process compiled or loaded first.
    """
    return cast(Function, _cached(numba.njit(forceinline=True, **_OPTIONS)(function)))


def inlined_in_order(function: Function) -> Function:
    """As `inlined`, but sums keep their brackets."""
    options = _OPTIONS | {"fastmath": {"contract"}}
    return cast(Function, _cached(numba.njit(forceinline=True, **options)(function)))


def _cached(dispatcher: Any) -> Any:
    if _LOCK is None or numba.config.DISABLE_JIT:
        return dispatcher

    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_FOLDER)
    try:
        dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = users_folder
    compile_unlocked = dispatcher.compile

    def compile_locked(signature: Any) -> Any:
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # some network file systems cannot lock
                stack.enter_context(_LOCK)
            return compile_unlocked(signature)

    dispatcher.compile = compile_locked
    return dispatcher


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.extending.intrinsic`, typed."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
