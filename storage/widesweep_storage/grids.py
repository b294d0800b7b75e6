"""What was asked for: methods and their grids. With these, a view needs no physics."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from widesweep_storage.catalog import hashed_files
from widesweep_storage.errors import Damaged, StoreError
from widesweep_storage.records import MethodKey
from widesweep_storage.store import Array, Store, content_hash, from_npz, to_json, to_npz

SIZES = ("width", "n_train", "input_dim")

Cells = Mapping[str, Array]
"""Per cell: `id` and the `SIZES`; in a scattered grid also `index/<axis>` into each axis."""


@dataclass(frozen=True)
class Grid:
    """One method's part of one submission. Its values are plain JSON types."""

    method: str
    version: int
    axes: dict[str, list[Any]]
    """Cells run through these in C order, unless the grid is scattered."""
    fixed: dict[str, Any]
    implied: dict[str, Any] = field(default_factory=dict)
    """Parameters that were left unset, where one value describes every cell."""
    unread: dict[str, Any] = field(default_factory=dict)
    """Given, but without effect here. It places this grid if another one does read it."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Where to place other grids, which did not read or did not know a parameter of this one."""
    inner: dict[str, Any] = field(default_factory=dict)
    """The long name and the labels of inner dimensions such as time."""
    data: dict[str, str] = field(default_factory=dict)
    """The hash of the data behind each value of `dataset` that is not built in."""
    scattered: bool = False
    cells: str = ""
    spec: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    submitted: float = 0.0

    @property
    def key(self) -> MethodKey:
        return MethodKey(self.method, self.version)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_grids(store: Store, damaged: set[str] | None = None) -> dict[str, Grid]:
    """By path, oldest first."""
    known = {entry.name for entry in fields(Grid)}
    grids = {}
    for entry in hashed_files(store, "grids"):
        try:
            content = json.loads(store.get_hashed(entry.path))
            grids[entry.path] = Grid(**{key: content[key] for key in known & content.keys()})
        except FileNotFoundError:
            continue
        except Damaged:
            if damaged is not None:
                damaged.add(entry.path)
    return dict(sorted(grids.items(), key=lambda item: (item[1].submitted, item[0])))


def put_grid(store: Store, grid: Grid, cells: Cells) -> None:
    """Submitting the same grid again adds no file."""
    content = to_npz(cells, compress=True)
    store.put_hashed("cells", content, ".npz")
    grid = replace(grid, cells=content_hash(content))
    text = to_json(asdict(grid))
    same = (replace(old, submitted=grid.submitted) for old in read_grids(store).values())
    if all(to_json(asdict(old)) != text for old in same):
        store.put_hashed("grids", text, ".json")


def read_cells(store: Store, grid: Grid) -> Cells:
    path = f"cells/{grid.cells}.npz"
    try:
        return from_npz(store.get_hashed(path))
    except FileNotFoundError:
        raise Damaged(path) from None


def read_declaration(store: Store, method: MethodKey) -> dict[str, Any] | None:
    """A method's `summary`, the long names of its `parameters`, and its `outputs`."""
    path = _declaration_path(method)
    try:
        declaration: dict[str, Any] = json.loads(store.files.get(path))
    except (FileNotFoundError, ValueError):  # the next run writes it again
        return None
    return declaration


def merged_declaration(store: Store, method: MethodKey, new: Mapping[str, Any]) -> dict[str, Any]:
    """A method may gain outputs within one version, but an output keeps its dims and type."""
    old = read_declaration(store, method) or {"outputs": {}, "parameters": {}}
    for name, output in new["outputs"].items():
        before = old["outputs"].get(name, output)
        if (before["dims"], before["dtype"]) != (output["dims"], output["dtype"]):
            raise StoreError(
                f"In {store.url}, the output {name} of {method.name} is {before['dtype']} over "
                f"{before['dims']}, but now it is {output['dtype']} over {output['dims']}. "
                "Raise the method's version, or use a new store."
            )
    return {**new, **{part: old[part] | new[part] for part in ("outputs", "parameters")}}


def put_declaration(store: Store, method: MethodKey, declaration: Mapping[str, Any]) -> None:
    merged = merged_declaration(store, method, declaration)
    if merged != read_declaration(store, method):
        store.files.put(_declaration_path(method), to_json(merged))


def _declaration_path(method: MethodKey) -> str:
    return f"methods/{method.name}-{method.version}.json"
