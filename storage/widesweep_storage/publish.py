"""Write a view under a fresh name, then point the root at it. That last put is the only switch."""

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from widesweep_storage.catalog import hashed_files, record_files
from widesweep_storage.errors import StoreUnavailable
from widesweep_storage.store import FORMAT, Store, to_json
from widesweep_storage.view import ViewBuilder, fingerprint

_FINAL_ROUNDS = 3
_HOW_TO_READ = (
    'tree = xarray.open_datatree(store, engine="zarr"); results = tree[tree.attrs["current"]]'
)


@dataclass
class Publication:
    view: str = ""
    damaged: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


def root_attributes(store: Store) -> dict[str, Any]:
    """Empty until the first view is published."""
    try:
        return dict(json.loads(store.files.get("zarr.json"))["attributes"])
    except (FileNotFoundError, ValueError, KeyError):
        return {}


def is_up_to_date(store: Store, root: Mapping[str, Any]) -> bool:
    inputs = {entry.path for entry in record_files(store) + hashed_files(store, "grids")}
    return root.get("inputs") == fingerprint(inputs) and store.files.exists(
        f"{root['current']}/zarr.json"
    )


def publish(store: Store, *, final: bool = True, force: bool = False) -> Publication:
    """Bring the view up to date. Interim views are cleaned up sooner than final ones."""
    publication = Publication()
    # A slower publisher may have pointed the root at older data, so a final one looks again.
    for _ in range(_FINAL_ROUNDS if final else 1):
        root = root_attributes(store)
        if not force and is_up_to_date(store, root) and (root["final"] or not final):
            publication.view = root["current"]
            break
        publication, force = _write_view(store, final), False
    return publication


def _write_view(store: Store, final: bool) -> Publication:
    name = f"view-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"

    def put(files: Mapping[str, bytes]) -> None:
        store.files.put_unseen({f"{name}/{key}": content for key, content in files.items()})

    builder = ViewBuilder(put)
    try:
        files = builder.build(store, {"final": final})
        top = files.pop("zarr.json")
        put(files)
        store.files.put(f"{name}/zarr.json", top)  # last, so it marks the view as complete
    except OSError as error:
        with suppress(OSError):  # on a full disk, half a view would hold the last free space
            store.files.delete_folder(name)
        if isinstance(error, StoreUnavailable):
            raise
        raise StoreUnavailable(f"Cannot write a view of {store.url}: {error}.") from error
    store.files.put("zarr.json", _root_metadata(name, json.loads(top)))
    return Publication(name, builder.damaged, builder.problems)


def _root_metadata(name: str, view: dict[str, Any]) -> bytes:
    """A group whose one child is the view, so that xarray never lists the other folders."""
    listing = view["consolidated_metadata"]
    members = {name: view | {"consolidated_metadata": listing | {"metadata": {}}}}
    members |= {f"{name}/{path}": node for path, node in listing["metadata"].items()}
    attributes = view["attributes"] | {"format": FORMAT, "current": name, "read": _HOW_TO_READ}
    root = {"attributes": attributes, "consolidated_metadata": listing | {"metadata": members}}
    return to_json(view | root)
