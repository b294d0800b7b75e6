"""The union of one method's grids: sorted axes, and where each grid's cells lie in them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from widesweep_storage.errors import Damaged, StoreError
from widesweep_storage.grids import SIZES, Cells, Grid, read_cells, read_declaration
from widesweep_storage.records import MethodKey
from widesweep_storage.store import Array, Store

_WAY_OUT = "Use a new store, or keep to the store's setting."


@dataclass(frozen=True)
class Union:
    grids: tuple[Grid, ...]
    axes: dict[str, list[Any]]
    """In alphabetical order, so that a view does not depend on how its specs were written."""
    fixed: dict[str, Any]
    """Given in some grid, with one value in all."""
    implied: dict[str, Any]
    """Given in none, with one value in all."""
    defaults: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def positions(self, grid: Grid, cells: Cells) -> Array:
        """The flat index in the union of each cell of a grid."""
        count = len(cells["id"])
        flat = np.zeros((count,) if grid.scattered else grid.shape, np.int64)
        for name, labels in self.axes.items():
            place = {label: index for index, label in enumerate(labels)}
            own = np.array([place[value] for value in _values(grid, name, self.defaults) or []])
            if name in grid.axes and grid.scattered:
                own = own[cells[f"index/{name}"]]
            elif name in grid.axes:
                own = own.reshape([-1 if axis == name else 1 for axis in grid.axes])
            else:
                own = own[0]
            flat = flat * len(labels) + own
        return np.ravel(flat)


def _values(grid: Grid, name: str, defaults: dict[str, Any]) -> list[Any] | None:
    if name in grid.axes:
        return grid.axes[name]
    for source in (grid.fixed, grid.implied, grid.unread, defaults):
        if name in source:
            return [source[name]]
    return None


def unite(grids: Sequence[Grid]) -> Union:
    """Raises a `StoreError` that names the parameter if the grids cannot share one array."""
    method = grids[0].method
    _check_data(grids)
    defaults = {name: value for grid in grids for name, value in grid.defaults.items()}
    given = sorted({name for grid in grids for name in (*grid.axes, *grid.fixed)})
    axes, fixed = {}, {}
    for name in given:
        per_grid = [_values(grid, name, defaults) for grid in grids]
        if None in per_grid:
            raise StoreError(
                f"{name} is given in one sweep of {method} and not in another, so they cannot "
                f"share a store: the other has no one value of {name}, or spells it differently. "
                f"{_WAY_OUT}"
            )
        values = [value for own in per_grid for value in own or []]
        first = values[0]
        other = next((value for value in values if value != first), None)
        if other is None:
            fixed[name] = first
        elif isinstance(first, list):
            raise StoreError(
                f"{name} = {_shown(other)}, but the store holds {method} at {name} = "
                f"{_shown(first)}. A list is one value and cannot become an axis. {_WAY_OUT}"
            )
        else:
            axes[name] = sorted_labels(name, values)
    implied = {
        name: value
        for name, value in {k: v for grid in grids for k, v in grid.implied.items()}.items()
        if name not in given and all(_values(g, name, defaults) == [value] for g in grids)
    }
    return Union(tuple(grids), axes, fixed, implied, defaults)


def sorted_labels(name: str, values: Iterable[Any]) -> list[Any]:
    distinct = list(dict.fromkeys(values))
    words = [value for value in distinct if isinstance(value, str)]
    if 0 < len(words) < len(distinct):
        number = next(value for value in distinct if not isinstance(value, str))
        raise StoreError(
            f"{name} = {words[0]!r} and {name} = {number!r} cannot lie on one axis. "
            "Use a store for each."
        )
    return sorted(distinct)


def _check_data(grids: Sequence[Grid]) -> None:
    digests: dict[str, str] = {}
    for grid in grids:
        for label, digest in grid.data.items():
            if digests.setdefault(label, digest) != digest:
                raise StoreError(
                    f"dataset = {label!r} has changed since the store was made: its hash was "
                    f"{digests[label][:8]} and is now {digest[:8]}. Use a new store, or give the "
                    "file a new name, which makes dataset an axis."
                )


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 60 else f"{text[:40]}... ({len(value)} values)"


@dataclass(frozen=True)
class Group:
    """One child of a view."""

    name: str
    method: MethodKey
    union: Union
    declaration: dict[str, Any]

    def cells(self, store: Store, damaged: set[str]) -> dict[str, Array]:
        """Flat over the union: `requested`, `id` and the sizes, which are zero where unknown."""
        size = self.union.size
        table = {"requested": np.zeros(size, bool), "id": np.zeros(size, "S16")}
        table |= {name: np.zeros(size, np.int64) for name in SIZES}
        distinct = {(g.cells, str(g.axes), str(g.fixed)): g for g in self.union.grids}
        for grid in distinct.values():
            try:
                cells = read_cells(store, grid)
            except Damaged as error:
                damaged.add(str(error))
                continue
            positions = self.union.positions(grid, cells)
            table["requested"][positions] = True
            for name in ("id", *SIZES):
                table[name][positions] = cells[name]
        return table


def groups(store: Store, grids: Iterable[Grid]) -> tuple[list[Group], list[str]]:
    """The children of a view, and why any grid was left out."""
    by_method = defaultdict(list)
    for grid in grids:
        by_method[grid.key].append(grid)
    found, problems = [], []
    for method, own in by_method.items():
        declaration = read_declaration(store, method)
        if declaration is None:
            problems.append(f"The declaration of {method.name} is damaged. Run its spec again.")
            continue
        newest = max(other.version for other in by_method if other.name == method.name)
        name = method.name if method.version == newest else f"{method.name}_v{method.version}"
        found.append(Group(name, method, unite_those_that_fit(own, problems), declaration))
    return found, problems


def unite_those_that_fit(grids: Sequence[Grid], problems: list[str]) -> Union:
    """Two submitters at once may each miss the other's conflicting grid. The first one counts."""
    try:
        return unite(grids)
    except StoreError:
        union = unite(grids[:1])
    for grid in grids[1:]:
        try:
            union = unite([*union.grids, grid])
        except StoreError as error:
            problems.append(f"A grid is left out of the view. {error}")
    return union
