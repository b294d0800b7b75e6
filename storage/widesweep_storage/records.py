"""A record: the results of a batch of points, as columns. Records are the source of truth."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numcodecs import Zstd

from widesweep_storage.migrations import FIRST_REVISION
from widesweep_storage.status import DONE, FAILED
from widesweep_storage.store import Array, Store, from_npz, to_json, to_npz

_STORED_ROW = np.dtype(
    [("id", "S16"), ("status", "i1"), ("seconds", "<f8"), ("finished", "<f8"), ("attempt", "<i8")]
)
ROW = np.dtype([*_STORED_ROW.descr, ("revision", "<i2"), ("fingerprint", "S16"), ("outdated", "?")])
"""A file keeps the `Stamp` once for each attempt. `outdated` is not stored, but judged anew."""


def no_rows() -> Array:
    return np.empty(0, ROW)


class MethodKey(NamedTuple):
    name: str
    version: int


class Stamp(NamedTuple):
    """Which code gave a result, a checkpoint or a kept state."""

    revision: int
    """Of widesweep's numerics. Zero marks a result that is outdated whatever comes."""
    fingerprint: str = ""
    """Of a user's method."""

    def __str__(self) -> str:
        return f"{self.revision}_{self.fingerprint}".rstrip("_")


class Row(NamedTuple):
    id: bytes
    status: int
    error: str
    seconds: float
    finished: float
    values: Mapping[str, Array]


class Column(NamedTuple):
    """One output of many points. It may be ragged, and absent from some."""

    values: Array
    """Flat. Text has the object dtype."""
    shapes: Array
    """(rows, 1 + dims). A row's first entry is 1 if it has the output, so its product is a size."""


@dataclass(frozen=True)
class Record:
    method: MethodKey
    rows: Array
    columns: dict[str, Column]
    attempts: dict[str, Any]
    """The software versions and the `Stamp` behind each attempt id in `rows`."""

    def to_bytes(self) -> bytes:
        header = {**self.method._asdict(), "attempts": self.attempts}
        rows = self.rows[list(_STORED_ROW.names or ())].astype(_STORED_ROW)
        arrays = {}
        for name, column in self.columns.items():
            arrays[f"shapes/{name}"] = column.shapes
            if column.values.dtype == object:
                arrays[f"text/{name}"] = _json_array(column.values.tolist())
            else:
                arrays[f"values/{name}"] = column.values
        # Zstandard finds what points have in common, in a tenth of the time that a zip file takes.
        outputs = np.frombuffer(Zstd().encode(to_npz(arrays)), np.uint8)
        return to_npz({"header": _json_array(header), "rows": rows, "outputs": outputs})

    @staticmethod
    def from_bytes(content: bytes) -> "Record":
        arrays = from_npz(content)
        if "outputs" in arrays:  # format 1 has them beside the rows
            arrays |= from_npz(Zstd().decode(arrays.pop("outputs")))
        columns = {}
        for key, array in arrays.items():
            kind, _, name = key.partition("/")
            if kind in ("text", "values"):
                values = array if kind == "values" else np.array(json.loads(array.tobytes()), "O")
                columns[name] = Column(values, arrays[f"shapes/{name}"])
        return replace(Record.without_columns(arrays), columns=columns)

    @staticmethod
    def without_columns(arrays: Mapping[str, Array]) -> "Record":
        header, stored = json.loads(arrays["header"].tobytes()), arrays["rows"]
        rows = np.zeros(len(stored), ROW)
        rows[list(_STORED_ROW.names or ())] = stored
        attempts, places = np.unique(stored["attempt"], return_inverse=True)
        about = [header["attempts"][str(attempt)] for attempt in attempts]
        for name, absent in Stamp(FIRST_REVISION)._asdict().items():
            rows[name] = np.array([one.get(name, absent) for one in about])[places]
        return Record(MethodKey(header["name"], header["version"]), rows, {}, header["attempts"])


def _json_array(value: Any) -> Array:
    return np.frombuffer(to_json(value), np.uint8)


def commit(
    store: Store, method: MethodKey, rows: Sequence[Row], versions: Mapping[str, str], stamp: Stamp
) -> str:
    """When this returns, the points are safe."""
    attempt = secrets.randbits(63)
    table = np.array(
        [(r.id, r.status, r.seconds, r.finished, attempt, *stamp, False) for r in rows], ROW
    )
    names = dict.fromkeys(chain.from_iterable(row.values for row in rows))
    by_row = [list(map(row.values.get, names)) for row in rows]
    columns = dict(zip(names, map(_column, zip(*by_row, strict=True)), strict=True))
    if any(row.error for row in rows):
        columns["error"] = _column([np.array(row.error) if row.error else None for row in rows])
    record = Record(method, table, columns, {str(attempt): {**versions, **stamp._asdict()}})
    return store.put_hashed("records", record.to_bytes(), ".npz")


def _column(arrays: Sequence[Array | None]) -> Column:
    present = [array for array in arrays if array is not None]
    own = [None if array is None else array.shape for array in arrays]
    kinds = {shape: number for number, shape in enumerate(dict.fromkeys(own))}
    width = 1 + max(len(shape or ()) for shape in kinds)
    absent, ones = (0,) * width, (1,) * width
    rows = [absent if shape is None else (1, *shape, *ones)[:width] for shape in kinds]
    values = np.ravel(present) if len(kinds) == 1 else np.concatenate(present, axis=None)
    shapes = np.array(rows, "<i4")[[kinds[shape] for shape in own]]
    return Column(values.astype(object) if values.dtype.kind == "U" else values, shapes)


def widened(shapes: Array, width: int) -> Array:
    """Points with one output lack the last dimension of those with several. It has length 1."""
    missing = width - shapes.shape[1]
    return np.pad(shapes, [(0, 0), (0, missing)], constant_values=1) if missing else shapes


def merge(records: Sequence[Record]) -> Record:
    """All rows of several records of one method."""
    columns = {}
    for name, example in {k: v for record in records for k, v in record.columns.items()}.items():
        parts = [
            record.columns.get(name)
            or Column(example.values[:0], np.zeros((len(record.rows), 1), "<i4"))
            for record in records
        ]
        width = max(part.shapes.shape[1] for part in parts)
        shapes = np.concatenate([widened(part.shapes, width) for part in parts])
        values = np.concatenate([part.values for part in parts])
        columns[name] = Column(values, shapes * shapes[:, :1])
    attempts = {key: value for record in records for key, value in record.attempts.items()}
    rows = np.concatenate([record.rows for record in records])
    return Record(records[0].method, rows, columns, attempts)


def best_rows(rows: Array, ids: Array) -> Array:
    """For each id, the position of the row that counts, or -1.

    An outdated row comes last. Any verdict beats a failure, a newer revision an older, and done
    the other verdicts. Then the earliest counts, so a result never changes; among failures the
    latest, so that a retry shows its own message.
    """
    if len(rows) == 0:
        return np.full(len(ids), -1)
    failed = rows["status"] == FAILED
    rank = np.where(failed, 2, (rows["status"] != DONE) - 2 * rows["revision"])
    time = np.where(failed, -1, 1) * rows["finished"]
    order = np.lexsort((rows["attempt"], time, rank, rows["outdated"]))
    order = order[np.argsort(rows["id"][order], kind="stable")]
    sorted_ids = rows["id"][order]
    place = np.minimum(np.searchsorted(sorted_ids, ids), len(rows) - 1)
    return np.where(sorted_ids[place] == ids, order[place], -1)


def statuses(rows: Array, ids: Array) -> Array:
    """The status of each id; zero is pending."""
    return np.asarray(np.append(rows["status"], np.int8(0))[best_rows(rows, ids)])


def outdated_ids(rows: Array) -> Array:
    """Sorted. A point is outdated if it has no other rows than outdated ones."""
    ids = np.unique(rows["id"][rows["outdated"]])
    return np.setdiff1d(ids, rows["id"][~rows["outdated"]]) if len(ids) else ids
