"""How the time and the peak memory of one `langevin` point grow at ten times N, P and steps."""

import tracemalloc

from points import whole_point
from timing import Row, best_seconds

BASE = {"T": 0.1, "N": 500, "d": 32, "P": 64, "replicas": 8, "dt": 1e-3, "times": [2]}
TENFOLD = {"N": {"N": 5000}, "P": {"P": 640}, "steps": {"times": [20]}}


def _peak_megabytes(run):
    """Of the arrays of NumPy and of compiled code, without the interpreter and its libraries."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure() -> list[Row]:
    runs = [whole_point(**BASE | change) for change in ({}, *TENFOLD.values())]
    costs = {
        ("time", "s"): best_seconds(*runs, repeats=1),
        ("memory", "MB"): [_peak_megabytes(run) for run in runs],
    }
    return [
        Row(f"Ten times {name}: {what}", grown, "the base point", base, unit, grown / base, "")
        for (what, unit), (base, *others) in costs.items()
        for name, grown in zip(TENFOLD, others, strict=True)
    ]
