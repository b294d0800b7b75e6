"""The one way to measure networks, and to turn independent groups of measurements into outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.errors import Diverged
from widesweep_pipeline.networks.snapshot import Snapshot
from widesweep_pipeline.observables.error_bars import mean_with_error
from widesweep_pipeline.observables.kernel_sums import kernel_estimates, with_root_of_change
from widesweep_pipeline.observables.losses import TrainedLoss
from widesweep_pipeline.observables.sampled_predictor import (
    negative_log_likelihood,
    sampled_predictor,
)
from widesweep_pipeline.observables.table import USER, Block, Observable, table
from widesweep_pipeline.observables.teacher import (
    HISTOGRAMS,
    mean_histogram,
    teacher_task,
    variance_ratio,
)
from widesweep_pipeline.point import Point

_LARGEST = 1e60  # the error of a variance needs fourth powers


class Groups(NamedTuple):
    """Independent groups of networks or of draws, along the first axis. Time may be the second."""

    means: Values
    """Of what `Observer.measure` gives."""
    within: Array
    """The variance of f about the group's mean."""
    kernels: Array | None = None
    """From `KernelSums.means`."""
    halves: Array | None = None
    """If the groups are pairs, half the difference of their two f."""

    def mixed(self, other: "Groups", weight: float, error: float) -> "Groups":
        """With this weight on another state. The groups scatter in it as its `error` demands."""

        def mix(own: Array, others: Array) -> Array:
            groups = min(len(own), len(others))
            signs = np.cos(2 * np.pi * np.arange(groups) / groups)
            weights = weight + error * signs * math.sqrt((groups - 1) / np.mean(signs**2))
            return np.asarray(own[:groups] + (weights * (others[:groups] - own[:groups]).T).T)

        means = {name: mix(own, other.means[name]) for name, own in self.means.items()}
        centre = means["f"].mean(axis=0)
        squares = (state.within + np.square(state.means["f"] - centre) for state in (self, other))
        within = mix(*squares) - np.square(means["f"] - centre)
        if self.kernels is None or other.kernels is None:
            return Groups(means, within)
        return Groups(means, within, mix(self.kernels, other.kernels))


class Observer:
    def __init__(self, point: Point, data: Dataset, observables: Sequence[Observable] = ()) -> None:
        self.point, self.data, self._table = point, data, table(observables)
        self.loss, self.task = TrainedLoss.of(point, data), teacher_task(point, data)

    def measure(self, snapshot: Snapshot, *, costly: bool = True) -> Values:
        """`f` and the table of observables, with the network as the first axis."""
        block = Block(snapshot, self.point, self.data, self.loss, self.task, costly)
        values = {"f": snapshot.f}
        for observable in self._table:
            if observable.applies(block):
                values |= observable.function(block)
        return values

    def summarise(self, groups: Groups) -> Values:
        """Every output with its error. What has no rule of its own here is a plain mean."""
        means = dict(groups.means)
        values = sampled_predictor(self.loss, means.pop("f"), groups.within, groups.halves)
        if "probability" in means:
            values |= negative_log_likelihood(means.pop("probability"))
        if self.task is not None:
            values |= variance_ratio(means) | {"bin_centre": self.task.bin_centre}
        if groups.kernels is not None:
            values |= with_root_of_change(kernel_estimates(groups.kernels, self.data.y))
        for key, samples in means.items():
            average = mean_histogram if key in HISTOGRAMS else mean_with_error
            values |= average(key.removeprefix(USER), samples)
        return values


def check_size(f: Array, data: Dataset) -> None:
    if not max(float(np.abs(f).max()), float(np.abs(data.y).max())) < _LARGEST:
        raise Diverged(
            "The predictions or the labels are too large to average. "
            "Use a smaller sigma and sigma0, or normalize the data."
        )


def relative_error(means: Array, within: Array) -> float:
    """The standard error of the predictions over their standard deviation, as mean squares."""
    if len(means) < 2:
        return math.nan
    between = means.var(axis=0, ddof=1).sum()
    return math.sqrt(between / len(means) / (abs(between + within.mean(axis=0).sum()) or 1.0))
