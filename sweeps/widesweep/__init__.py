"""Sweeps of Langevin-trained wide networks and their theories.

`__all__` is the public API. Each name is imported on first use, so that the command line starts
without the numerics.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from widesweep.boundaries import boundary
    from widesweep.comparison import compare, extrapolate
    from widesweep.extend import make_method, with_observables
    from widesweep.plots.figures import phase_diagram, plot
    from widesweep.queries import query
    from widesweep.refinement import refine
    from widesweep.report import write_report
    from widesweep.results import open_store as open
    from widesweep.runner import run
    from widesweep.selection import select
    from widesweep.single import kernel, solve
    from widesweep_pipeline.errors import InputError, NoSolution
    from widesweep_pipeline.estimators.weights import Observable
    from widesweep_pipeline.outputs import Output

__all__ = [
    "InputError",
    "NoSolution",
    "Observable",
    "Output",
    "boundary",
    "compare",
    "extrapolate",
    "kernel",
    "make_method",
    "open",
    "phase_diagram",
    "plot",
    "query",
    "refine",
    "run",
    "select",
    "solve",
    "with_observables",
    "write_report",
]

_HOMES = {
    "InputError": "widesweep_pipeline.errors:InputError",
    "NoSolution": "widesweep_pipeline.errors:NoSolution",
    "Observable": "widesweep_pipeline.estimators.weights:Observable",
    "Output": "widesweep_pipeline.outputs:Output",
    "boundary": "widesweep.boundaries:boundary",
    "compare": "widesweep.comparison:compare",
    "extrapolate": "widesweep.comparison:extrapolate",
    "kernel": "widesweep.single:kernel",
    "make_method": "widesweep.extend:make_method",
    "open": "widesweep.results:open_store",
    "phase_diagram": "widesweep.plots.figures:phase_diagram",
    "plot": "widesweep.plots.figures:plot",
    "query": "widesweep.queries:query",
    "refine": "widesweep.refinement:refine",
    "run": "widesweep.runner:run",
    "select": "widesweep.selection:select",
    "solve": "widesweep.single:solve",
    "with_observables": "widesweep.extend:with_observables",
    "write_report": "widesweep.report:write_report",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'widesweep' has no attribute {name!r}")
        module, attribute = _HOMES[name].split(":")
        return getattr(importlib.import_module(module), attribute)


def __dir__() -> list[str]:
    return list(__all__)
