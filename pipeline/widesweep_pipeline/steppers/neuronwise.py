"""Chains of one hidden layer that renew one neuron at a time, with the readout integrated out.

A batch of neurons is taken out of the A of readout.py, which leaves the cavity vector v = A^-1 y.
Each of them then follows a short Hamiltonian trajectory in the potential -(v.h)^2 / (2 (1 + q)),
which would be its exact one if its h.A^-1 h were the typical q. That guide does not depend on the
batch, so a Metropolis test of each neuron on the U of collapsed.py makes the chain exact. Where the
other neurons can stand in for it, one or two sweeps give an independent network.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import get_blas_funcs

from widesweep_pipeline.arrays import Array
from widesweep_pipeline.control import current_control
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.ensembles.ensemble import Ensemble, rows
from widesweep_pipeline.ensembles.setup import is_factored
from widesweep_pipeline.errors import Diverged
from widesweep_pipeline.fused.neurons import judge_in_turn
from widesweep_pipeline.machine.noise import Stream
from widesweep_pipeline.networks.activations import Activation
from widesweep_pipeline.networks.network import Weights
from widesweep_pipeline.point import Point, model_of
from widesweep_pipeline.steppers.chains import Sizes
from widesweep_pipeline.steppers.collapsed import CollapsedChains, ShiftedLabels, rounded
from widesweep_pipeline.steppers.hamiltonian import Move, propose
from widesweep_pipeline.steppers.readout import GaussianReadout
from widesweep_pipeline.steppers.tuning import Mover, Tuning

_MOST_ROUNDING = 1e-3  # of the energy, over T, for each neuron
_MOST_CONDITION = 1e6  # for `auto`: a sweep's rounding can grow as its square
_MOST_MISFIT = (
    4.0  # for `auto`: with more, a few neurons carry the labels, and the guide fails them
)
_FIRST_TURN = 0.5  # in the warm-up, so that all neurons shrink together, as in training
_LARGEST_TURN = 12.0  # all but one in fifteen neurons are then offered a quarter turn
_STEP = 0.8  # an angle at which the guide, and not the step, limits the acceptance
_ACCEPTANCE = 0.3  # near the longest way for each sweep, as in any random walk
_ONE = 1 + 1e-13  # a leverage may round to exactly 1, which the check of the rounding then reports
_RENEWAL = 0.8  # of a network between two draws, which cost nearly a sweep each
_BLOCK_SECONDS = 7e-3  # of one gradient of the chains that share the interpreter's time


def batch_size(features: float, samples: float) -> int:
    """Larger batches make quicker products, but the cavity must still span the samples."""
    spare = features - samples
    return min(max(8 * round(spare / 100), 8), 64) if spare >= 20 else 4


class SweepTuning(Tuning):
    """`length` is the share of a network that one sweep renews."""

    def advance(self, move: Mover, budget: int, typed: float) -> None:
        wanted = max(_RENEWAL / self.length, 1) if self.is_warm and self.length else 1
        steps = round(min(wanted, self._most_steps(budget)))
        outcome = self.take(move, steps, self.step_size, self.allowance)
        # The harmonic mean, so that the slowest chains are not left behind
        acceptance = 1 / float(np.exp(np.minimum(outcome.energy_error, 5.0)).mean())
        offered = self.step_size**2 / (2 + self.step_size**2)
        self.length += self._gain * (acceptance * offered - self.length)
        self.step_size *= (acceptance / _ACCEPTANCE) ** (self._gain / 1.5)
        self.step_size = min(self.step_size, _FIRST_TURN if self.allowance else self.largest)
        self.age += not self.allowance
        if outcome.kinetic_after.sum() < (1 + self.length) * outcome.kinetic_before.sum():
            self.allowance = 0.0


@dataclass
class Sweep:
    """Some chains during a sweep. Their neurons are the second axis."""

    hidden: Array
    features: Array
    """As at the start of the sweep."""
    inverse: Array
    labels: ShiftedLabels
    normals: Array
    """For each neuron: two for its threshold, then its momenta."""
    misfit: Array


class NeuronwiseChains(CollapsedChains):
    @staticmethod
    def objection(point: Point) -> str | None:
        model = model_of(point)
        if len(model.widths) > 1 or model.blocks[-1].fan_in != model.N or is_factored(point):
            return "needs one hidden layer, dense or pooled, and not a wide linear one"
        return CollapsedChains.objection(point) if point.dt == "auto" else "takes no dt"

    @staticmethod
    def seconds_per_draw(sizes: Sizes) -> float:
        spare = 1 - sizes.samples / sizes.features
        if spare <= 0 or sizes.misfit > _MOST_MISFIT or sizes.condition > _MOST_CONDITION:
            return math.inf
        batches = sizes.features / batch_size(sizes.features, sizes.samples)
        each = 4 * sizes.gradient + 10 * sizes.product + sizes.solving
        each += 5e-4 * batches / min(sizes.chains, math.ceil(_BLOCK_SECONDS / sizes.gradient))
        return max(0.4 * sizes.misfit / spare, 1) * each

    def __init__(self, ensemble: Ensemble, data: Dataset) -> None:
        super().__init__(ensemble, data)
        self.tuning = SweepTuning(_FIRST_TURN, _LARGEST_TURN, self.tuning.rejections)
        self._X = np.ascontiguousarray(ensemble.X * self._top.network.scales[0], ensemble.dtype)
        self._X_transposed = np.ascontiguousarray(self._X.T)
        self._readouts = dict[range, GaussianReadout]()
        """Of each block's present weights, to save the next move from computing it again."""

    def move(self, steps: int, angle: float, allowance: float) -> Move:
        move = super().move(steps, angle, allowance)
        self.ensemble.state.step += steps - 1  # each sweep has drawn its own noise
        return move

    def _blocks(self, steps: int) -> list[range]:
        everyone = range(self.count)
        size = math.ceil(_BLOCK_SECONDS / self.ensemble.step_seconds)
        return [everyone[i : i + size] for i in everyone[::size]]

    def _move(self, steps: int, angle: float, allowance: float, block: range) -> Move:
        """Sweeps, in which the batches' angles spread evenly about `angle`."""
        ensemble, state, own = self.ensemble, self.state, rows(block)
        (hidden, old_readout), labels = ensemble.weights(block), self._labels(own)
        hidden = np.array(hidden, order="C")
        readout = self._readouts.get(block) or self._conditional([hidden], labels)[1]
        (_, N, inputs), totals = hidden.shape, np.zeros((4, len(block)))
        size = batch_size(N, len(self._y))
        for step in range(ensemble.step, ensemble.step + steps):
            current_control().pause()
            normals = ensemble.normals(Stream.STEPS, step, block, N, inputs + 2)
            features = readout.features.mT[:, :N]
            sweep = Sweep(hidden, features, readout.inverse, labels, normals, readout.misfit)
            for first in range(0, N, size):
                # The guide misleads heavy neurons, so only short turns move them.
                share = 2 * ((step * math.sqrt(2) + (1 + first // size) * math.sqrt(3)) % 1)
                turn = min(angle * share, math.pi / 2)
                totals += self._renew(sweep, slice(first, min(first + size, N)), turn)
            readout = self._readouts[block] = self._conditional([hidden], labels)[1]
            rounding = np.abs(readout.misfit - sweep.misfit).max() / N
            if not rounding < (math.inf if allowance else _MOST_ROUNDING):
                raise Diverged(
                    "The kernel of the hidden layer is too close to singular to renew one neuron "
                    'at a time. Use sampler = "collapsed" or "hmc".'
                )

        prior = ensemble.normals(Stream.AUXILIARY, ensemble.step + 1, block, old_readout[0].size)
        drawn = self._draw(readout, labels, prior.astype(hidden.dtype), block)
        top = drawn.reshape(old_readout.shape) * ensemble.model.sigma[-1]
        ensemble.set_weights(block, [hidden, top])
        f, (gained, offered, before, after) = readout.features @ drawn.mT, totals
        state.f[own] = (f if self._top.basis is None else self._top.basis @ f).reshape(len(f), -1)
        state.misfit[own] = readout.misfit
        squares = np.column_stack([after / steps, np.square(prior, dtype=float).sum(axis=1)])
        state.kinetic_temperature[own] = squares / self._sizes
        return Move(-np.log(gained / offered), np.ones(len(block), bool), before / 2, after / 2)

    def _activities(self, unit: Activation, neurons: Array, chains: int) -> tuple[Array, Array]:
        """Summed over the positions of each sample, and the slopes; (chains, neurons, rows)."""
        network = self._top.network
        value, slope = unit.in_place(neurons @ self._X_transposed)
        value = value.reshape(chains, len(neurons) // chains, -1, network.positions)
        pooled = value.sum(axis=3) if network.positions > 1 else value[..., 0]
        return pooled, slope.reshape(*value.shape[:2], -1)

    def _guide(self, unit: Activation, cavity: Array, neurons: Weights) -> Weights:
        """The gradient of -(cavity.activities)^2 / 2, summed over the outputs."""
        activities, slope = self._activities(unit, neurons[0], len(cavity))
        overlaps, positions = -(activities @ cavity.mT), self._top.network.positions
        along = cavity.repeat(positions, axis=2) if positions > 1 else cavity
        slope *= overlaps * along if cavity.shape[1] == 1 else overlaps @ along
        return [slope.reshape(len(neurons[0]), -1) @ self._X]

    def _cavity(self, sweep: Sweep, vectors: Array, solved: Array, k: int) -> Array:
        """v over the root of 1 + q, in the units of the activities; (chains, outputs, samples).

        `vectors` are the batch's k features and then the labels, and `solved` is A^-1 times them.
        """
        products, own, labels = (vectors @ solved.mT).astype(float), solved[:, :k], sweep.labels
        resolvent = np.linalg.inv(_ONE * np.eye(k) - products[:, :k, :k])
        cavity = solved[:, k:] + (products[:, k:, :k] @ resolvent).astype(own.dtype) @ own
        trace = sweep.inverse.trace(axis1=1, axis2=2) + (resolvent * (own @ own.mT)).sum((1, 2))
        # 1/(1 + q) is one minus the mean leverage of the other neurons.
        leverage = (len(self._y) - labels.ridge * trace) / max(sweep.hidden.shape[1] - k, 1)
        pull = labels.pull((cavity * vectors[:, k:]).sum(axis=(1, 2))) * (1 - leverage)
        cavity *= self._top.network.scales[-1] * np.sqrt(np.maximum(pull, 0))[:, None, None]
        basis = self._top.basis
        return np.asarray(cavity if basis is None else cavity @ basis.T.astype(own.dtype))

    def _renew(self, sweep: Sweep, batch: slice, turn: float) -> Array:
        """Gives the distance gained and offered, and the squared momenta before and after."""
        old, normals = sweep.hidden[:, batch], sweep.normals[:, batch]
        (chains, k, inputs), labels = old.shape, sweep.labels
        vectors, solved = np.empty((2, chains, 2 * k + self._y.shape[1], len(self._y)), old.dtype)
        vectors[:, k : 2 * k], vectors[:, 2 * k :] = sweep.features[:, batch], self._y.T
        np.matmul(vectors[:, k:], sweep.inverse, out=solved[:, k:])
        steps = math.ceil(turn / _STEP)
        unit = rounded(self._top.network.activation, turn / steps)
        guide = partial(self._guide, unit, self._cavity(sweep, vectors[:, k:], solved[:, k:], k))
        start, momenta = (
            [x.reshape(-1, inputs).astype(old.dtype, copy=False)] for x in (old, normals[..., 2:])
        )
        proposal = propose(
            start, momenta, guide, self.ensemble.model.sigma[:1], steps, turn / steps
        )

        new = self._activities(unit, proposal.weights[0], chains)[0] * self._top.network.scales[-1]
        vectors[:, :k] = self._top.in_basis(new.mT).mT
        np.matmul(vectors[:, :k], sweep.inverse, out=solved[:, :k])
        products = (vectors @ solved.mT).astype(float)
        before, after = proposal.before.reshape(chains, k), proposal.after.reshape(chains, k)
        rises, weights = proposal.prior_rise.reshape(chains, k) + (after - before) / 2, 0 * before
        thresholds = np.square(normals[..., :2], dtype=float).sum(axis=2) / 2
        judge_in_turn(products, labels.gain, labels.relief, thresholds, rises, weights)

        accepted, multiply = rises < thresholds, get_blas_funcs("gemm", dtype=old.dtype)
        old[accepted] = proposal.weights[0][accepted.ravel()]
        for chain, moved in enumerate(map(np.flatnonzero, np.tile(accepted, 2))):
            lines, inverse = solved[chain, moved], sweep.inverse[chain]
            mixed = products[chain, moved][:, moved].astype(old.dtype) @ lines
            if len(moved):
                multiply(1.0, mixed.T, lines.T, 1.0, inverse.T, trans_b=True, overwrite_c=True)
        sweep.misfit = products[:, 2 * k :, 2 * k :].trace(axis1=1, axis2=2)
        # What counts is how far the neurons get that matter most to f.
        weights *= 2 * math.sin(turn / 2) ** 2
        gained = weights * np.exp(-np.maximum(np.nan_to_num(rises, nan=np.inf), 0))
        return np.asarray(
            np.sum([gained, weights, before, np.where(accepted, after, before)], axis=2)
        )
