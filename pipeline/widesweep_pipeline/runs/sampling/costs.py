"""Roughly what a sampling run costs in time and memory, and what a shorter one saves of that."""

import math
from collections.abc import Mapping
from typing import Any

from widesweep_pipeline.ensembles.setup import (
    basis_entries,
    ensemble_memory,
    rough_curvature,
    state_entries,
)
from widesweep_pipeline.method import USUAL_OVERRUN, kernel_memory
from widesweep_pipeline.observables.kernel_sums import kernel_groups
from widesweep_pipeline.outputs import BINS
from widesweep_pipeline.point import Point, model_of
from widesweep_pipeline.runs.sampling.choice import (
    SAMPLERS,
    averaging_seconds,
    candidates,
    sizes_of,
)
from widesweep_pipeline.runs.sampling.diagnostics import segments_per_chain
from widesweep_pipeline.runs.sampling.records import BLOCKS
from widesweep_pipeline.runs.sampling.starts import BOTH_ENDS
from widesweep_pipeline.runs.sampling.umbrella import MOST_WINDOWS

_GROWTH = {"tolerance": -1, "max_steps": 1, "replicas": 1}
GROWS = tuple(_GROWTH)
_STRAINED, _STATES_OVERRUN = 10.0, 60.0  # 84 chains in windows, or a shallow state's long run
_DRAW_SECONDS = 35e-6  # the interpreter's, for one chain among sixteen


def expected_moves(point: Point, noise: float = 1.0) -> float:
    """Roughly how many trajectories each chain takes: warm-up, and two to an independent draw.

    `noise` is the share of the variance of f that is left after averaging over the readout.
    """
    return float(24 + max(40, 2 * noise / (point.tolerance**2 * point.replicas)))


def share_left(earlier: Mapping[str, Any], point: Point) -> float | None:
    """`Continuation.share_left`."""
    if any(sign * (getattr(point, name) - earlier[name]) < 0 for name, sign in _GROWTH.items()):
        return None
    before = point.replace(**{name: earlier[name] for name in GROWS})
    done, new = expected_moves(before) * before.replicas, expected_moves(point) * point.replicas
    return float(max(1 - done / new, expected_moves(point, 0.0) * point.replicas / new / 2))


def _quantities(point: Point) -> float:
    data = point.dataset
    return float(2 * ((data.P + data.P_test) * (data.n_outputs or 1) + BINS + 50))


def kept_record_bytes(point: Point) -> float:
    """The most that the sums of a finished run may add to its networks."""
    return float(4 * point.replicas * state_entries(point) + 80e3)


def state_bytes(point: Point) -> float:
    sums = 8 * point.replicas * segments_per_chain(point.replicas) * _quantities(point)
    weights = 8 * (point.replicas * state_entries(point) + basis_entries(point))
    return float(weights + min(sums, kept_record_bytes(point)))


def records_memory(point: Point) -> float:
    """With a copy for a checkpoint, and one for the outputs."""
    P, chains = point.dataset.P, point.replicas
    kernels = 2 * kernel_groups(chains * segments_per_chain(chains), P) * P**2
    return float(
        24 * (kernels + 2 * BLOCKS * chains * _quantities(point)) + kernel_memory(point, 4)
    )


def memory(point: Point) -> float:
    """The evidence and a second mode each need windows, which hold their weights and one copy."""
    sets = 2 if point.evidence else _may_have_states(point)
    windows = 8 * len(BOTH_ENDS) * MOST_WINDOWS * 2 * sets * state_entries(point)
    # The sampler of single neurons holds their features, and two forms of A.
    P, chains = point.dataset.P, point.replicas + len(BOTH_ENDS)
    readouts = (
        8.0 * chains * P * (2 * P + point.N) * ("neuronwise" in candidates(point) and point.N > P)
    )
    return float(ensemble_memory(point) + readouts + windows + records_memory(point))


def _misfit(point: Point) -> float:
    """`Sizes.misfit`, for labels of size 1."""
    crowding = point.dataset.P / min(point.layer_widths)
    level = (
        math.prod(min(x, 1e3) for x in point.layer_sigma) ** 2 * max(1 - crowding, 0.2) + point.T
    )
    return float(2 * crowding * model_of(point).chi * point.gamma0**2 / (level or 1.0))


def seconds(point: Point) -> float:
    stiffness = rough_curvature(point) * max(point.layer_sigma) ** 2 / (point.T or 1.0)
    sizes = sizes_of(point, stiffness / 2, _misfit(point), 1.0)
    draw, name = min((SAMPLERS[x].seconds_per_draw(sizes), x) for x in candidates(point))
    noise = 1.0 if name == "hmc" else min(sizes.misfit / 10, 1)
    moves = expected_moves(point, noise / (1 + (candidates(point) != ["hmc"])))  # by the control
    work = min(moves * draw, 5 * point.max_steps * sizes.gradient)
    work += moves * (
        _DRAW_SECONDS + 2 * sizes.gradient + min(averaging_seconds(point, sizes), draw)
    )
    # The springs of the windows halve their step.
    return float(work * (point.replicas + len(BOTH_ENDS) * (1 + 4 * MOST_WINDOWS * point.evidence)))


def _may_have_states(point: Point) -> bool:
    """Labels that reshape the hidden layers may hold a second state, or a shallow one."""
    return _misfit(point) > _STRAINED


def overrun(point: Point) -> float:
    return _STATES_OVERRUN if _may_have_states(point) else USUAL_OVERRUN
