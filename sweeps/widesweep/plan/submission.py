"""Plans meet a store: do they fit what it holds, and which of their points are missing?"""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from widesweep.limits import MAX_CELLS
from widesweep.plan.points import Plan, inner_labels
from widesweep.spec.load import Spec
from widesweep.spec.methods import code_digest, is_built_in
from widesweep.versions import software_versions
from widesweep_pipeline.arrays import Array
from widesweep_pipeline.data.source import Source
from widesweep_pipeline.errors import InputError
from widesweep_pipeline.method import Method
from widesweep_pipeline.registry import known_parameters
from widesweep_storage.grids import (
    SIZES,
    Grid,
    merged_declaration,
    put_declaration,
    put_grid,
    read_grids,
)
from widesweep_storage.records import MethodKey, statuses
from widesweep_storage.status import FAILED, PENDING
from widesweep_storage.store import Store
from widesweep_storage.union import Group, unite, unite_those_that_fit

_OWN_CODE = "method source"


@dataclass(frozen=True)
class Submission:
    """Checked against a store, but not yet written to it."""

    plans: list[Plan]
    grids: list[Grid]
    sources: list[Source]
    notices: list[str]

    def put(self, store: Store) -> None:
        present = {entry.name for entry in store.files.entries("data")}
        for source in self.sources:
            if f"{source.digest}.npz" not in present or not _is_intact(store, source):
                store.put_data(source.digest, source.to_bytes())
        for plan, grid in zip(self.plans, self.grids, strict=True):
            put_declaration(store, grid.key, _declaration(plan.method, grid))
            put_grid(store, replace(grid, submitted=time.time()), _stored_cells(plan))


def _is_intact(store: Store, source: Source) -> bool:
    try:
        return Source.from_bytes(store.get_data(source.digest)) == source
    except Exception:  # whatever is wrong with it, it is written again
        return False


def prepare(
    spec: Spec, plans: list[Plan], store: Store | None, *, recompute: bool = False
) -> Submission:
    """Raises if the plans cannot join the store. Writes nothing."""
    old = list(read_grids(store).values()) if store else []
    # The content identifies data, so a file that was moved or renamed keeps its label.
    stored = {digest: label for grid in reversed(old) for label, digest in grid.data.items()}
    labels = {source: stored.get(source.digest, label) for source, label in spec.labels.items()}
    grids = [_grid(plan, labels, spec.document) for plan in plans]
    notices = []
    for plan, grid in zip(plans, grids, strict=True):
        versions = {other.version for other in old if other.method == grid.method}
        if versions and grid.version not in versions and not recompute:
            raise InputError(
                f"The store holds {grid.method} in result version {max(versions)}, but this is "
                f"version {grid.version}, whose numbers differ. Use a new store, or --recompute, "
                "which keeps the old results beside the new."
            )
        if versions and grid.version < max(versions):
            notices.append(f"These results of {grid.method} go to {grid.method}_v{grid.version}.")
        siblings = [other for other in old if other.key == grid.key]
        if store and siblings:
            notices += _check_growth(store, plan, grid, siblings)
    return Submission(plans, grids, list(labels), notices)


def _check_growth(store: Store, plan: Plan, grid: Grid, siblings: Sequence[Grid]) -> list[str]:
    declaration = merged_declaration(store, grid.key, _declaration(plan.method, grid))
    before = unite_those_that_fit(siblings, [])
    after = unite([*before.grids, grid])
    if after.size > MAX_CELLS:
        factors = " x ".join(f"{len(axis):,} {name}" for name, axis in after.axes.items())
        raise InputError(
            f"With the grids already in the store, {grid.method} would have {after.size:,} cells "
            f"({factors}), but the limit is {MAX_CELLS:,}. Use a new store."
        )
    # The last guard against mixing: one cell is one point, whichever grid asks for it.
    held = Group("", grid.key, replace(after, grids=before.grids), declaration).cells(store, set())
    places = after.positions(grid, _stored_cells(plan))
    if (held["requested"][places] & (held["id"][places] != plan.table["id"])).any():
        raise InputError(
            f"The store holds other points of {grid.method} under the same parameter values: the "
            "method now reads other parameters. Raise its version, or use a new store."
        )
    new_axes = [name for name in after.axes if name not in before.axes]
    notices = [f"{name} becomes an axis of {grid.method}." for name in new_axes]
    # Not refused, because mending a method is how its failed points get to be retried.
    if any(old.versions.get(_OWN_CODE) != grid.versions.get(_OWN_CODE) for old in siblings):
        notices.append(
            f"Warning: the code of {grid.method} has changed, but the store keeps the points of "
            "its old code. If their numbers differ, raise the method's version or use a new store."
        )
    return notices


def _grid(plan: Plan, labels: Mapping[Source, str], document: dict[str, Any] | None) -> Grid:
    def plain(value: Any) -> Any:
        return json.loads(json.dumps(value, default=labels.__getitem__))

    known, axes = known_parameters([plan.method]), plan.cells.axes
    own_code = {} if is_built_in(plan.method) else {_OWN_CODE: code_digest(plan.method)}
    used = axes.get("dataset", [plan.given.get("dataset")])
    return Grid(
        method=plan.method.name,
        version=plan.method.version,
        axes=plain(axes),
        fixed=plain(dict(sorted(plan.given.items()))),
        implied=plain(plan.implied),
        unread=plain({k: v for k, v in sorted(plan.cells.fixed.items()) if k not in plan.given}),
        defaults={
            name: plain(known[name].default)
            for name in sorted([*axes, *plan.given])
            if known[name].default is not None
        },
        inner=plain(inner_labels(plan.implied | plan.given)),
        data={label: source.digest for source, label in labels.items() if source in used},
        scattered=plan.cells.index is not None,
        spec=document,
        versions=software_versions() | own_code,
    )


def _stored_cells(plan: Plan) -> dict[str, Array]:
    columns = {name: plan.table[name] for name in ("id", *SIZES)}
    return columns | {f"index/{name}": own for name, own in (plan.cells.index or {}).items()}


def _declaration(method: Method, grid: Grid) -> dict[str, Any]:
    known = known_parameters([method])
    return {
        "summary": method.summary,
        "parameters": {name: known[name].meaning for name in grid.axes | grid.fixed | grid.implied},
        "outputs": {
            output.name: {
                "long_name": output.long_name,
                "dims": list(output.dims),
                "dtype": output.dtype,
            }
            for output in method.outputs
        },
    }


def key_of(method: Method) -> MethodKey:
    return MethodKey(method.name, method.version)


@dataclass(frozen=True)
class Standing:
    """How far one plan has come. Cells that are one point count once."""

    plan: Plan
    points: Array
    """One cell number for each distinct point."""
    status: Array

    def missing(self, *, retry_failed: bool = False) -> Array:
        """Cell numbers, costly ones first, and those that share data and a kernel side by side."""
        wanted = (self.status == PENDING) | (retry_failed & (self.status == FAILED))
        numbers = np.sort(self.points[wanted])
        own = self.plan.table[numbers]
        return numbers[np.lexsort((own["kernel"], own["data"], -np.floor(np.log2(own["seconds"]))))]


def standing(plan: Plan, rows: Array) -> Standing:
    ids, points = np.unique(plan.table["id"], return_index=True)
    return Standing(plan, points, statuses(rows, ids))


def estimated_bytes(plan: Plan, numbers: Array) -> float:
    """Of the records of some cells, at the first cell's switches. A view takes as much again."""
    fields = vars(plan.method.point(next(iter(plan.cells))))
    train, test = plan.table["n_train"][numbers].astype(float), fields["dataset"].P_test
    lengths = {dim: len(own) for dim, (_, own) in inner_labels(plan.implied | plan.given).items()}
    samples = {"train_sample": train, "test_sample": test}
    samples |= dict.fromkeys(("sample", "sample2"), train + test)
    switches = {"cov_test": "two_time", "cov_full": "full_covariance"}
    total = 41.0 * len(numbers)
    for output in plan.method.outputs:
        is_off = not fields.get(switches.get(output.name.removesuffix("_sem"), ""), True)
        if not is_off and (fields["per_sample"] or samples.keys().isdisjoint(output.dims)):
            size = np.full(len(numbers), 8.0)
            for dim in output.dims:
                size *= (lengths | samples).get(dim, 10)
            total += float(size.sum()) + 4 * (1 + len(output.dims)) * len(numbers)
    return total
