"""The search for other modes, by a few chains from starts that lie far apart.

A chain has arrived as soon as its averages agree with the sample's. One that has not arrived after
half as many draws as the sample has, and is stationary, is in another mode. One that arrives late
has met a shallow mode, which the sample must be long enough to enter often.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.runs.sampling.posterior import Posterior
from widesweep_pipeline.runs.sampling.recorder import Recorder
from widesweep_pipeline.runs.sampling.sample import SIGNATURE, Sample, judged
from widesweep_pipeline.runs.sampling.starts import BOTH_ENDS

_FIRST_NUMBER = 2**30  # beyond that of any replica, so that the noise is new
_FIRST_DRAWS, _LAST_DRAWS = 8, 64  # the fewest to arrive in, and to count as being elsewhere
# Mean squares of the deviations, in their errors. A chain that fails by chance tries again.
_ONE_QUANTITY, _ALL_PREDICTIONS = 20.0, 3.5
_APART = 2.5  # standard deviations of the learned fraction, from either side
_DRAWS_PER_DELAY = 2000  # a shallow mode with 1% of the weight is then visited about twenty times


class Mode(NamedTuple):
    start: str
    """From which it was reached."""
    fractions: Array
    """Draws of the learned fraction; (chains, draws)."""
    f: Array
    """Its mean in independent groups."""
    distance: float
    """The largest squared shift of a quantity from the sample, over its variance there."""
    reverse_distance: float
    """The same over its variance in this mode."""
    is_weighable: bool
    """Whether it is the only other mode, and the learned fraction leads there."""


@dataclass
class Arrivals:
    has_arrived: Array
    delay: Array
    """The draws that each chain has spent far from the sample's learned fraction."""


class Search(Recorder):
    def __init__(self, posterior: Posterior, sample: Sample) -> None:
        self._posterior, self._sample = posterior, sample
        self._starts = BOTH_ENDS + ("teacher",) * 2 * (posterior.starts.teachers is not None)
        self.laws = count = len(self._starts)
        numbers = range(_FIRST_NUMBER, _FIRST_NUMBER + count)
        self._chains = posterior.chains(posterior.starts.named(numbers, self._starts))
        super().__init__(posterior.run, self._chains, dict.fromkeys(SIGNATURE, slice(None)))
        self.moves_per_draw = sample.moves_per_draw
        self.state.goal = max(sample.seen // 16, _FIRST_DRAWS)
        self._arrivals = Arrivals(np.zeros(count, bool), np.zeros(count))
        self.run.join("search", self.state)
        self.run.join("arrivals", self._arrivals)

    def observe(self, number: int) -> Values:
        return self._posterior.measure(self._chains)

    def other_mode(self) -> Mode | None:
        """If there is none, the sample is made long enough for any shallow mode."""
        self.run_until(self._shortfall)
        if not self._arrivals.has_arrived.all():
            return self._mode(~self._arrivals.has_arrived)
        if delay := self._arrivals.delay.max():
            self._sample.run_to_tolerance(_DRAWS_PER_DELAY * delay)
        return None

    def _moments(self, recorder: Recorder) -> list[Array]:
        """The means and the variances within groups, each with the signature and then f."""
        parts = dict.fromkeys(SIGNATURE, slice(None)) | {"f": judged(self.run.data)}
        return list(recorder.blocks.groups(recorder.segments, recorder.layout.indices(parts)))

    def _distances(self, variances: Array) -> tuple[Array, Array]:
        """For each chain: the largest in its signature, and that of its predictions."""
        means, few = self._moments(self._sample)[0].mean(axis=0), len(self.watched)
        squares = np.square(self._moments(self)[0] - means)
        variances = variances + np.square(1e-14 * means) + 1e-300  # a frozen layer has none
        together = squares[:, few:].sum(axis=1) / variances[few:].sum()
        return (squares[:, :few] / variances[:few]).max(axis=1), together

    def _shortfall(self) -> float:
        sample, arrivals = self._sample, self._arrivals
        if arrivals.has_arrived.all():  # the sample may have grown since
            return 0.0
        means = self._moments(sample)[0]
        share = sample.seen / sample.segments / self.seen + 1 / len(means)
        single, together = self._distances(share * means.var(axis=0, ddof=1))
        arrivals.has_arrived |= (single <= _ONE_QUANTITY) & (together <= _ALL_PREDICTIONS)
        is_long = self.seen >= max(sample.seen / 2, _LAST_DRAWS)
        if arrivals.has_arrived.all() or (is_long and self.spread() < math.inf):
            return 0.0
        offsets = np.abs(self.trace.series[..., 0] - sample.fractions.mean())
        far = (offsets > _APART * sample.fractions.std()).mean(axis=1)
        arrivals.delay += self.seen * far * (~arrivals.has_arrived & (far > 0.5))
        return math.inf

    def _mode(self, away: Array) -> Mode:
        series, sampled = self.trace.series, self._sample.fractions
        means, spreads = series.mean(axis=1), series.std(axis=1)
        shifts = np.abs(means[:, 0] - sampled.mean())
        farthest = int(np.argmax(np.where(away, shifts, -1)))
        is_near = np.abs(means - means[farthest]) <= _APART * (spreads + spreads[farthest])
        members = away & is_near.all(axis=1)
        start = self._starts[np.argmax(members)]
        is_apart = shifts[farthest] > _APART * (sampled.std() + spreads[farthest, 0])
        # A neuron finds the teacher in a jump, which no spring on the learned fraction controls.
        is_weighable = is_apart and (members == away).all() and start != "teacher"
        variances = self._moments(self._sample)[1], self._moments(self)[1][away]
        there, here = (
            np.max(self._distances(x.mean(axis=0)), axis=0)[away].max() for x in variances
        )
        f = self.moments("f", 4)[0]
        f = f.reshape(-1, len(away), f.shape[1])[:, members].reshape(-1, f.shape[1])
        is_weighable = bool(is_weighable and self.seen >= _FIRST_DRAWS)
        return Mode(start, series[members, :, 0], f, there, here, is_weighable)
