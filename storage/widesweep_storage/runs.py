"""Runs in progress. They leave notes in the store, so following one needs no scheduler."""

import json
import os
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from widesweep_storage.store import Store, to_json

HEARTBEAT_SECONDS = 10.0
_SILENT_SECONDS = 120.0


def note_path(run: str) -> str:
    return f"runs/{run}.json"


def put_note(store: Store, run: str, state: str, **details: Any) -> None:
    """`state` is submitted, running, finished, stopped or broken."""
    place = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    store.files.put(note_path(run), to_json({"run": run, "state": state, **place, **details}))


def read_note(store: Store, run: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(store.files.get(note_path(run))))
    return {}


def read_notes(store: Store) -> list[dict[str, Any]]:
    """Oldest first."""
    names = [entry.name for entry in store.files.entries("runs")]
    notes = [read_note(store, name[:-5]) for name in names if name.endswith(".json")]
    return sorted((note for note in notes if note), key=lambda note: note["time"])


def is_live(note: dict[str, Any]) -> bool:
    if note["state"] == "submitted":  # it waits in a queue, where nothing can beat for it
        return True
    if note["state"] != "running" or time.time() - note["time"] > _SILENT_SECONDS:
        return False
    # A detached run outlives its process, because the scheduler starts it again elsewhere.
    is_here = note["host"] == socket.gethostname() and not note.get("detached")
    return not is_here or psutil.pid_exists(note["pid"])


def request_cancel(store: Store, run: str) -> None:
    store.files.put(f"runs/{run}.cancel", b"")


def cancel_requested(store: Store, run: str) -> bool:
    return store.files.exists(f"runs/{run}.cancel")
