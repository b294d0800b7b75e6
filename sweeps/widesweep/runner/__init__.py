"""Running a sweep: batches out, receipts in, and a view at the end."""

from widesweep.runner.sweeps import run, run_points

__all__ = ["run", "run_points"]
