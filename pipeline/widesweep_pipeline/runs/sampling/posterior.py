"""A point's posterior: the chains that sample it, and what is measured on them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.ensembles.ensemble import Ensemble, rows
from widesweep_pipeline.errors import Diverged
from widesweep_pipeline.networks.network import by_output
from widesweep_pipeline.observables.kernel_sums import KernelSums
from widesweep_pipeline.observables.observer import Observer
from widesweep_pipeline.observables.table import Observable
from widesweep_pipeline.point import model_of
from widesweep_pipeline.runs.run import Run
from widesweep_pipeline.runs.sampling.choice import SAMPLERS, choose, has_control
from widesweep_pipeline.runs.sampling.sample import EarlierDraws, Sample, fit
from widesweep_pipeline.runs.sampling.starts import Starts
from widesweep_pipeline.runs.sampling.stein import Stein
from widesweep_pipeline.runs.sampling.stein_sums import DeepStein, ShallowStein
from widesweep_pipeline.steppers.chains import NetworkChains
from widesweep_pipeline.steppers.readout import ReadoutProblem


class Posterior:
    def __init__(self, run: Run, observables: Sequence[Observable] = ()) -> None:
        self.run, self.point, self.data = run, run.point, run.data
        self.choice = choose(run.point, run.data, run.span)
        moves_readout = not SAMPLERS[self.choice.sampler].integrates_readout
        self.starts = Starts(run, self.choice.dtype, moves_readout=moves_readout)
        self.observer = Observer(run.point, run.data, observables)
        self._observables = tuple(own.key for own in observables)
        if self.choice.readout_dtype:
            self._readout = ReadoutProblem(model_of(run.point), run.data)

    def chains(self, ensemble: Ensemble) -> NetworkChains:
        with np.errstate(all="ignore"):
            chains = SAMPLERS[self.choice.sampler](ensemble, self.data)
            if not np.isfinite(chains.objective.energy(chains.state.f)).all():
                raise Diverged(
                    "The loss of the initial networks, over T, overflows. "
                    "Use a smaller sigma0 or a larger T, or normalize."
                )
        return chains

    def sample(self, start: str, earlier: EarlierDraws | None = None) -> Sample:
        """With `earlier`, the run's saved networks replace the first ones, with their tuning."""
        point = self.point
        ensemble = self.starts.named(range(point.replicas), [start] * point.replicas)
        if earlier is not None:
            self.run.start_from_saved(ensemble)
            self.run.public = lambda: [ensemble.public()]
        chains = self.chains(ensemble)
        if earlier is not None:
            self.run.join(f"{self.choice.sampler}_tuning", chains.tuning)
        stein: Stein | None = None
        if (dtype := self.choice.readout_dtype) and has_control(point):
            of_depth = ShallowStein if len(point.layer_widths) == 1 else DeepStein
            stein = of_depth(self._readout, ensemble, dtype)
        measure = partial(self.measure, chains, stein)
        sample = Sample(start, self.run, chains, measure, self._observables, earlier, stein)
        sample.dt = 0.0 if point.dt == "auto" else point.dt
        sample.moves_per_draw = self.choice.moves_per_draw
        return sample

    def measure(
        self,
        chains: NetworkChains,
        stein: Stein | None = None,
        kernels: KernelSums | None = None,
        groups: Array | None = None,
    ) -> Values:
        """A `Measure`. Without `groups`, it gives only what tells modes apart."""
        ensemble, blocks, costly = chains.ensemble, [], kernels is not None
        for snapshot in ensemble.snapshots(math.inf):  # what feels no loss is drawn afresh
            counts = ensemble.model.weight_counts
            values = {"f": snapshot.f, "weight_variance": snapshot.squared_norms / counts}
            if groups is not None:
                values |= self.observer.measure(snapshot, costly=costly)
                if self.choice.sampler == "neuronwise":  # which renews heavy neurons last
                    values["heaviest"] = np.abs(by_output(snapshot.upper[-1])).max(axis=(1, 2))
                if kernels is not None:
                    kernels.add(snapshot, groups[rows(snapshot.replicas)])
            if self.starts.teachers is not None:
                values["overlap"] = self.starts.overlaps(ensemble.weights(snapshot.replicas))
            if dtype := self.choice.readout_dtype:
                averaged, readout = self._readout.predictions(snapshot, dtype)
                values |= averaged
                if stein is not None:
                    values |= stein.observe(snapshot, readout, values["f"], costly=costly)
            blocks.append(values)
        if len(blocks) > 1:
            values = {name: np.concatenate([block[name] for block in blocks]) for name in values}
        own = {"kinetic_temperature": chains.state.kinetic_temperature}
        return values | own | {"fit": fit(chains.state.f, chains.objective.y)}
