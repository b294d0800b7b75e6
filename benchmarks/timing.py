"""What every benchmark shares: one row of the table, and fair timing on a noisy machine."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    ours: float
    peer_name: str
    peer: float
    unit: str
    ratio: float
    target: str


def best_seconds(*runs: Callable[[], object], repeats: int = 5) -> list[float]:
    """The least CPU time of each run, after one call to warm up.

    The runs take turns, so that a slow spell of the machine hits them all.
    """
    for run in runs:
        run()
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = time.process_time()
            run()
            best[index] = min(best[index], time.process_time() - start)
    return best
