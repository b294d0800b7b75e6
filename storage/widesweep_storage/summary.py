"""How far a store has come, read from its records and not from a view."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from widesweep_storage.catalog import Catalog
from widesweep_storage.grids import read_grids
from widesweep_storage.records import best_rows
from widesweep_storage.status import DONE, PENDING, STATUSES
from widesweep_storage.store import Array
from widesweep_storage.union import Group, groups


class Example(NamedTuple):
    status: str
    cell: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class MethodSummary:
    name: str
    axes: dict[str, list[Any]]
    statuses: Counter[str]
    """Of the requested points. Cells that are one point count once."""
    seconds: float
    examples: list[Example]
    """One point of each status that comes with a reason."""


def summarise(catalog: Catalog, *, examples: bool = True) -> tuple[list[MethodSummary], list[str]]:
    """Each method, and what is wrong with the store. Reusing a catalog reads only new records."""
    rows, damaged = catalog.rows(), set(catalog.damaged)
    children, problems = groups(catalog.store, read_grids(catalog.store, damaged).values())
    summaries = [
        _summary(catalog, child, rows[child.method], damaged, examples) for child in children
    ]
    advice = "does not match its hash. Running the spec again replaces it."
    return summaries, problems + [f"{path} is damaged: it {advice}" for path in sorted(damaged)]


def _summary(
    catalog: Catalog, child: Group, rows: Array, damaged: set[str], with_examples: bool
) -> MethodSummary:
    cells = child.cells(catalog.store, damaged)
    requested = np.flatnonzero(cells["requested"])
    ids, firsts = np.unique(cells["id"][requested], return_index=True)
    best = best_rows(rows, ids)
    status = np.append(rows["status"], np.int8(PENDING))[best]
    counts = Counter({STATUSES[code]: int(n) for code, n in enumerate(np.bincount(status)) if n})
    examples = []
    for code in sorted(set(np.unique(status).tolist()) - {PENDING, DONE}) if with_examples else []:
        point = np.flatnonzero(status == code)[firsts[status == code].argmin()]
        place = np.unravel_index(requested[firsts[point]], child.union.shape)
        axes = child.union.axes
        cell = {name: axes[name][index] for name, index in zip(axes, place, strict=True)}
        reason = catalog.reason(child.method, rows[best[point]])
        examples.append(Example(STATUSES[code], cell, reason))
    seconds = float(rows["seconds"][best[best >= 0]].sum())
    return MethodSummary(child.name, child.union.axes, counts, seconds, examples)
