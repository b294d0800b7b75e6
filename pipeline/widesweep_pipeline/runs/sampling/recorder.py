"""The record of some chains' draws, and the one rule by which every sampling run stops.

A record that is not stationary, or is short against the memory of the chains, counts as warm-up.
It is discarded for one twice as long. The first that passes is extended until it is long enough.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.runs.run import Run
from widesweep_pipeline.runs.sampling import diagnostics
from widesweep_pipeline.runs.sampling.records import Blocks, Layout, Trace
from widesweep_pipeline.steppers.chains import Chains
from widesweep_pipeline.steppers.tuning import Tuning

FIRST_RECORD = 24  # draws: the fewest in which chains that mix at once are seen to do so
_STATIONARY = 0.4  # `diagnostics.spread` at 2.5 independent draws in a segment
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 3.0  # of a record between two verdicts, which are not free
_MOVES_PER_PAUSE, _STEPS_PER_PAUSE = 16, 64  # at most so many moves, unless they are long
# Chains that are still apart after this share of the budget could not reach a tolerance within it.
_PATIENCE, _PATIENT_DRAWS = 1 / 16, 256


@dataclass
class RecorderState:
    chains: Any
    tuning: Tuning
    blocks: Blocks
    trace: Trace
    draw: Array
    first_step: int
    """Of the record."""
    warm_up_steps: int = 0
    goal: int = FIRST_RECORD
    """The draws at which the record is next judged."""
    first_goal: int = FIRST_RECORD
    """That with which it began. The memory of the chains is a small part of it."""
    is_stationary: bool = False


class Recorder(ABC):
    segments = 1
    """Into which each chain is cut for its errors."""
    laws = 1
    """The chains sample this many different laws, each in a run of consecutive chains."""
    dt = 0.0
    """A typed step."""
    moves_per_draw = 1

    def __init__(self, run: Run, chains: Chains, watched: Mapping[str, slice]) -> None:
        """`watched` has the entries of observed quantities that must show convergence."""
        self.run, self.chains, self.tuning = run, chains, chains.tuning
        self.budget: int = run.point.max_steps
        with np.errstate(all="ignore"):
            self.layout = Layout(self.observe(0))
        self.watched, count = self.layout.indices(watched), chains.count
        self.blocks = Blocks.empty(count, self.layout.size)
        self.trace = Trace.empty(count, len(self.watched))
        draw = np.zeros((count, self.layout.size))
        self.state = RecorderState(
            chains.state, self.tuning, self.blocks, self.trace, draw, self.tuning.steps
        )

    @abstractmethod
    def observe(self, number: int) -> Values:
        """This draw of the record, with the chain first. What is left out keeps its last value."""

    def run_until(self, shortfall: Callable[[], float]) -> bool:
        """`shortfall` tells how many times longer the record must be, or is infinite to discard it.

        The result is false if the budget ran out first, or the chains are stuck.
        """
        while True:
            self._reach_goal()
            if (factor := shortfall()) <= 1:
                return True
            if self.tuning.steps >= self.budget or self.is_stuck:
                return False
            # Draws are only given up if there are steps enough to replace them.
            recorded = self.tuning.steps - self.state.first_step
            if factor == math.inf and self.tuning.steps + 3 * recorded <= self.budget:
                self.discard()
            else:
                growth = min(max(_LEAST_GROWTH, factor), _MOST_GROWTH)
                self.state.goal = math.ceil(self.seen * growth)

    def spread(self) -> float:
        """About R-hat^2 - 1, or infinite if the record is still warm-up."""
        series, blocks = self._scaled(self.trace.series), self.blocks.means(self.watched)
        if self.seen < FIRST_RECORD or not diagnostics.moving(series).any():
            return math.inf
        if diagnostics.drifts(self._scaled(blocks)):
            return math.inf
        spread = diagnostics.spread(series)
        self.state.is_stationary |= spread <= _STATIONARY
        return spread if self.state.is_stationary else math.inf

    @property
    def seen(self) -> int:
        return self.blocks.seen

    @property
    def is_stuck(self) -> bool:
        """Whether the chains are in different modes, and waiting for them is hopeless."""
        if self.seen < _PATIENT_DRAWS or self.tuning.steps < _PATIENCE * self.budget:
            return False
        series = self._scaled(self.trace.series)
        return diagnostics.spread(series) > 1 and not diagnostics.drifts(series)

    def moments(self, name: str, segments: int = 0) -> tuple[Array, Array]:
        """The mean and the variance of a flat quantity, within each segment of each chain."""
        return self.blocks.groups(segments or self.segments, self.layout.columns[name])

    def discard(self) -> None:
        state = self.state
        state.goal, state.first_goal, state.is_stationary = 2 * self.seen, 2 * self.seen, False
        self._count_as_warm_up()
        self.tuning.restart()
        self.blocks.clear()
        self.trace.clear()

    def _count_as_warm_up(self) -> None:
        """Called after each move before the first draw, and for each discarded record."""
        self.state.warm_up_steps += self.tuning.steps - self.state.first_step
        self.state.first_step = self.tuning.steps

    def _reach_goal(self) -> None:
        tuning = self.tuning
        while tuning.steps < self.budget and (
            self.seen < self.state.goal or self.seen % (self.blocks.length * self.segments)
        ):
            if 2 * (tuning.steps + 1) > self.budget:
                tuning.end_warm_up()
            is_warm, before = tuning.is_warm, tuning.steps
            with np.errstate(all="ignore"):  # a trajectory that blows up is rejected
                self.chains.advance(self.budget, self.dt)
                if not is_warm:
                    self._count_as_warm_up()
                elif tuning.moves % self.moves_per_draw == 0:
                    self._record()
            if tuning.moves % _MOVES_PER_PAUSE == 0 or tuning.steps - before > _STEPS_PER_PAUSE:
                self.run.pause()
        if not self.seen:  # a shorter run has spent the budget
            self._record()

    def _record(self) -> None:
        draw = self.layout.pack(self.observe(self.seen), self.state.draw)
        self.blocks.add(draw)
        self.trace.add(draw[:, self.watched])

    def _scaled(self, series: Array) -> Array:
        """With every law on one scale."""
        if self.laws == 1:
            return series
        laws = series.reshape(self.laws, -1, *series.shape[1:])
        laws = laws - laws.mean(axis=(1, 2), keepdims=True)
        scale = np.sqrt(laws.var(axis=2, keepdims=True).mean(axis=1, keepdims=True))
        return np.asarray(laws / np.where(scale > 0, scale, 1)).reshape(series.shape)
