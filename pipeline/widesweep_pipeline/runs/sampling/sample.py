"""Chains from one start, run until their averages are as accurate as asked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.corrections import Correction
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.observables.kernel_sums import KernelSums, kernel_groups
from widesweep_pipeline.observables.observer import Groups, relative_error
from widesweep_pipeline.observables.teacher import HISTOGRAMS, RATIOS
from widesweep_pipeline.outputs import Output, declare
from widesweep_pipeline.runs.run import Run
from widesweep_pipeline.runs.sampling import diagnostics
from widesweep_pipeline.runs.sampling.recorder import Recorder
from widesweep_pipeline.runs.sampling.stein import Stein, controlled
from widesweep_pipeline.steppers.chains import Chains
from widesweep_pipeline.steppers.tuning import EXACT_MOVES

SAMPLE_READS = ("tolerance", "max_steps", "replicas", "seed")
DIAGNOSTICS = (
    *declare("r_hat", "ess", "converged", "step_count"),
    Output("burn_in_steps", "steps per chain that were discarded"),
    Output("dt_used", "time step of the sampling"),
    Output("relative_error", "standard error of the predictor over its standard deviation"),
)
STEP_BIAS = Correction(
    2, "Sampled averages had a bias from the time step, which could exceed their error bars."
)
SIGNATURE = ("fit", "weight_variance", "overlap")
"""The few numbers by which modes are told apart. The learned fraction comes first."""
_R_HAT_LIMIT = 1.05
_WATCHED_ENTRIES = 3  # of an array. All of them would cost more, and raise false alarms.
_MOVES_AFTER_FIT = 2  # so that the first draws have forgotten the networks of that fit
_DRAWS_PER_KERNEL = 4  # it costs more than all else that is observed, and has little noise

Measure = Callable[[KernelSums | None, Array], Values]
"""Every chain's draw. Given sums and each chain's group, also the costly parts."""


def judged(data: Dataset) -> slice:
    """The entries of f by which `tolerance` goes: the test inputs, if there are any."""
    return slice(data.y.size * bool(len(data.X_test)), None)


def fit(f: Array, y: Array) -> Array:
    """The learned fraction and the squared residual of each network."""
    return np.column_stack([f @ y / (y @ y or math.inf), np.vecdot(f - y, f - y)])


@dataclass
class EarlierDraws:
    """All that is kept of a shorter run's record. Its groups are the first axis."""

    means: Array = field(default_factory=lambda: np.empty((0, 0)))
    within: Array = field(default_factory=lambda: np.empty((0, 0)))
    """The variance of f."""
    draws: float = 0.0
    """In each group."""
    warm_up_steps: int = 0


class Sample(Recorder):
    def __init__(
        self,
        name: str,
        run: Run,
        chains: Chains,
        measure: Measure,
        observables: tuple[str, ...] = (),
        earlier: EarlierDraws | None = None,
        stein: Stein | None = None,
    ) -> None:
        """`observables` has the keys of further quantities that must show convergence."""
        self.name, self._measure, self._earlier = name, measure, earlier or EarlierDraws()
        self.segments, P = diagnostics.segments_per_chain(chains.count), len(run.data.y)
        self._kernels = KernelSums.empty(kernel_groups(chains.count * self.segments, P), P)
        first = judged(run.data).start
        watched: Mapping[str, slice] = {
            **dict.fromkeys([*SIGNATURE, "heaviest", "variance_along", *RATIOS], slice(None)),
            **dict.fromkeys(observables, slice(_WATCHED_ENTRIES)),
            **dict.fromkeys(["f", "f_controlled"], slice(first, first + _WATCHED_ENTRIES)),
        }
        super().__init__(run, chains, watched)
        self._kernels.clear()
        if self._earlier.means.shape[1] != self.layout.size:
            self._earlier = EarlierDraws(warm_up_steps=self.tuning.steps)
        self.state.warm_up_steps, self.converged = self._earlier.warm_up_steps, False
        self._stein = stein
        if stein is not None:
            self._refit()
            run.join(f"{name}_regression", stein.regression)
        run.join(name, self.state)
        run.join(f"{name}_kernels", self._kernels)

    def observe(self, number: int) -> Values:
        # A kernel is too large to keep for every block, so the segments of a chain take turns.
        turn = max(self.state.first_goal // 4, 2 * _DRAWS_PER_KERNEL) if number else 1
        groups = np.arange(self.chains.count) + number // turn % self.segments * self.chains.count
        return self._measure(None if number % _DRAWS_PER_KERNEL else self._kernels, groups)

    def discard(self) -> None:
        super().discard()
        self._kernels.clear()
        self._refit()

    def _refit(self) -> None:
        """The last moves of a warm-up fit the control variate, which is then fixed."""
        if self._stein is not None:
            self._stein.forget()
            last = max(EXACT_MOVES - self._stein.draws_to_fit - _MOVES_AFTER_FIT, 0)
            self.tuning.age = min(self.tuning.age, last)

    def _count_as_warm_up(self) -> None:
        super()._count_as_warm_up()
        left = EXACT_MOVES - _MOVES_AFTER_FIT - self.tuning.age
        if self._stein is not None and self.tuning.age and 0 <= left < self._stein.draws_to_fit:
            self._stein.fit()

    @property
    def draws(self) -> float:
        """Of all chains together."""
        return self.seen * self.chains.count + self._earlier.draws * len(self._earlier.means)

    @property
    def fractions(self) -> Array:
        """Draws of the learned fraction; (chains, draws)."""
        return self.trace.series[..., 0]

    def run_to_tolerance(self, fewest_draws: float = 0.0) -> None:
        def shortfall() -> float:
            if (spread := self.spread()) == math.inf:
                return spread
            groups = self.groups()
            error = max(self.relative_error(groups), self._error_of_sizes(groups))
            error /= self.run.point.tolerance
            # The plain R-hat costs little, and tells when the one with ranks is worth computing.
            factor = max(error**2, fewest_draws / self.draws, spread / (_R_HAT_LIMIT**2 - 1) / 1.3)
            if not factor <= 1:
                return factor
            return 1.0 if diagnostics.largest_r_hat(self.trace.series) <= _R_HAT_LIMIT else 1.3

        self.converged = self.run_until(shortfall)

    def _pooled(self) -> EarlierDraws:
        """This record together with the earlier draws, group by group."""
        means, within = self.blocks.groups(self.segments)
        columns, earlier = self.layout.columns, self._earlier
        within = within[:, columns["f"]]
        if "f_variance" in columns:  # over a readout that was integrated out
            within = within + means[:, columns["f_variance"]]
        draws = self.seen * self.chains.count / len(means)
        if not earlier.draws:
            return EarlierDraws(means, within, draws, self.state.warm_up_steps)
        index = np.arange(len(earlier.means)) % len(means)
        counts = draws + earlier.draws * np.bincount(index, minlength=len(means))[:, None]

        def pooled(new: Array, old: Array) -> Array:
            """Groups of equal weight, which have the mean and the error of the unequal ones."""
            sums = draws * new
            np.add.at(sums, index, earlier.draws * old)
            mean = sums.sum(axis=0) / counts.sum()
            return np.asarray(mean + (sums - counts * mean) / counts.mean())

        both, f = pooled(means, earlier.means), columns["f"]
        new, old, last = (
            np.square(x[:, f] - both[:, f].mean(0)) for x in (means, earlier.means, both)
        )
        within = pooled(within + new, earlier.within + old) - last
        return EarlierDraws(both, within, float(counts.mean()), self.state.warm_up_steps)

    def to_keep(self, most_bytes: float) -> EarlierDraws:
        own = self._pooled()
        if self.state.is_stationary and own.means.nbytes + own.within.nbytes <= most_bytes:
            return own
        return EarlierDraws()

    def groups(self, *, kernels: bool = False) -> Groups:
        own = self._pooled()
        means = self.layout.unpack(own.means)
        for name in ("fit", "overlap", "heaviest", "f_variance"):
            means.pop(name, None)
        # Neurons may never move between the peaks of a histogram, so only whole chains count.
        for name in means.keys() & HISTOGRAMS:
            means[name] = means[name].reshape(-1, self.chains.count, means[name].shape[1]).mean(0)
        within = self._apply_controls(means, own.within) if "f_controlled" in means else own.within
        sums = self._kernels.means() if kernels else None
        return Groups(means, within.reshape(means["f"].shape), sums)

    def _apply_controls(self, means: Values, plain: Array) -> Array:
        """Take them out of `means` and correct its f. Gives the variance within the groups."""
        f, size = means["f"].reshape(len(plain), -1), self.run.data.y.size
        control, test = f - means.pop("f_controlled").reshape(f.shape), np.s_[:, size:]
        new = np.hstack([controlled(f[part], control[part]) for part in (np.s_[:, :size], test)])
        means["f"] = new.reshape(means["f"].shape)
        # The scatter that the means have lost is still part of the variance of f.
        lost = np.square(f - f.mean(axis=0)) - np.square(new - new.mean(axis=0))
        within: Array = plain + lost * len(f) / max(len(f) - 1, 1)
        if "f_times_control" in means:
            centre = new[test].mean(axis=0)
            of_square = means.pop("f_times_control") - means.pop("f_with_control")
            square = plain[test] + np.square(f[test] - centre)
            better = within[test] + controlled(square, of_square - centre * control[test]) - square
            # A handful of draws can overshoot to a negative variance.
            within[test] = np.where(better.mean(axis=0) > 0, better, within[test])
        return within

    def _error_of_sizes(self, groups: Groups) -> float:
        """Of the variance of f, or of a layer's weights: 1/sqrt(n) for n independent normals."""
        f, norms = groups.means["f"], groups.means["weight_variance"]
        variances = (groups.within + np.square(f - f.mean(axis=0))).reshape(len(f), -1)
        errors = [
            x.var(axis=0).sum() / (len(x) - 1) / (np.square(x.mean(axis=0)).sum() or 1.0)
            for x in (variances[:, judged(self.run.data)], *norms.T)
        ]
        return math.sqrt(max(errors) / 2)

    def relative_error(self, groups: Groups) -> float:
        flat = (x.reshape(len(x), -1) for x in (groups.means["f"], groups.within))
        return relative_error(*(x[:, judged(self.run.data)] for x in flat))

    def diagnostics(self) -> Values:
        blocks, dt = self.blocks, self.tuning.step_size / self.chains.frequency
        sizes = diagnostics.effective_sizes(
            blocks.means(self.watched), blocks.variances(self.watched)
        )
        return {
            "converged": self.converged,
            "r_hat": diagnostics.largest_r_hat(self.trace.series),
            "ess": np.fmin.reduce(sizes) * self.draws / (self.seen * self.chains.count),
            "relative_error": self.relative_error(self.groups()),
            "step_count": self.tuning.steps,
            "burn_in_steps": self.state.warm_up_steps,
            "dt_used": self.dt if math.isclose(dt, self.dt) else dt,
        }
