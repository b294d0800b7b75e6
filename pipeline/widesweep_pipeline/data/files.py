"""Turn the value of `dataset` into a built-in name or a `Source`."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from widesweep_pipeline.data.selection import BUILT_IN
from widesweep_pipeline.data.source import Source, source_from_arrays
from widesweep_pipeline.errors import InputError, suggest


def open_dataset(
    value: Any, folder: Path | None = None, target: str | None = None, decimal: str | None = None
) -> str | Source:
    """`folder` is where a relative path starts. `target` and `decimal` are for tables."""
    if isinstance(value, Source) or (isinstance(value, str) and value in BUILT_IN):
        return value
    if isinstance(value, Mapping):
        return source_from_arrays(value)
    if not isinstance(value, str | os.PathLike):
        raise InputError(
            f"dataset must be a name, a path or a mapping of arrays, not {type(value).__name__}."
        )
    path = (folder or Path()) / Path(value).expanduser()
    if not path.exists():
        raise InputError(
            f"dataset = {str(value)!r} is neither a file nor a built-in data set. "
            f"{suggest(value, BUILT_IN)}"
        )
    return source_from_arrays(_read_npz(path))


def _read_npz(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file.")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read: {error}. It must hold plain arrays; pickles are never loaded."
        ) from error
