"""Particles for the full adaptive theory of one hidden layer, [RRSH] Eqs. 26-27.

The theory tilts the prior of a neuron by exp((chi/N) sigma_readout^2 (k.phi)^2 / 2), where k is the
discrepancy over T. For most k that has no normalisation, so the equations cannot be iterated.
Instead M neurons move in the energy (T/2) (|W|^2/sigma^2 + (chi/N) M y.k), with k = (K + T)^-1 y
for their own kernel K. This is a proper density, and it tends to the theory as M grows.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import linalg

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.ensembles.ensemble import rows
from widesweep_pipeline.errors import Diverged
from widesweep_pipeline.kernels.wide_network import WideNetwork
from widesweep_pipeline.machine.noise import Stream, normals
from widesweep_pipeline.networks.network import Weights
from widesweep_pipeline.observables.kernel_sums import KernelSums
from widesweep_pipeline.observables.teacher import network_observables, teacher_task
from widesweep_pipeline.point import Point
from widesweep_pipeline.runs.sampling.sample import fit
from widesweep_pipeline.steppers.chains import Chains, move_blocks
from widesweep_pipeline.steppers.hamiltonian import Move, metropolis, propose, thresholds
from widesweep_pipeline.steppers.hmc import ROUNDING
from widesweep_pipeline.steppers.tuning import FULL_LENGTH

SMALLER_BY = 4
"""A second cloud, smaller by this factor, shows the error of order 1/M and so removes it."""
_HEAVY = 100.0  # a particle's mean squared weight over that of the prior
_ROUGH_STEPS, _ROUGH_MOVE = 2000, 64  # in the warm-up of heavy particles, and in each of its moves
_ROUGH_HEAT = 2.0  # the kinetic energy at the end of such a move, over that at its start
_ROUGH_ALLOWANCE = 2.0  # it lets the potential energy rise by as much as the kinetic one


class Cloud:
    """One set of particles, of shape (d, M), with the k that they give."""

    def __init__(
        self, point: Point, data: Dataset, X: Array, particles: Array, rounding: float
    ) -> None:
        """`rounding` is the width over which the slope, and only that, passes a kink."""
        self._point, self._X, self.particles = point, X, particles
        self._share = point.layer_sigma[1] ** 2 / particles.shape[1]
        self._y, self._pull = data.y, point.chi / point.N * point.layer_sigma[1] ** 2
        preactivation, leak = X @ particles, point.activation.negative_slope
        ramp = np.clip(preactivation * (1 / rounding) + 0.5, 0, 1) if rounding else None
        self.activity, slope = point.activation.in_place(preactivation)
        self._slope = slope if ramp is None else leak + (1 - leak) * ramp
        self.products = (self.activity @ self.activity.T).astype(float)
        shifted = self._share * self.products
        shifted.flat[:: len(X) + 1] += point.T
        self._cholesky, failed = linalg.lapack.dpotrf(shifted.T, lower=1, overwrite_a=1)
        failed = failed or not np.isfinite(self._cholesky.diagonal()).all()
        self.k = self._solve(data.y) * (np.nan if failed else 1)
        self.overlap = self.k.astype(X.dtype) @ self.activity

    def _solve(self, right: Array) -> Array:
        return np.asarray(linalg.lapack.dpotrs(self._cholesky, right, lower=1)[0])

    @cached_property
    def _inverse(self) -> Array:
        return self._solve(np.eye(len(self._X)))

    def energy(self) -> float:
        """Over T, without the prior. In this form, the rounding of k enters at second order."""
        point, k = self._point, self.k
        misfit = (2 * self._y - point.T * k) @ k - self._share * np.square(
            self.overlap, dtype=float
        ).sum()
        volume = np.log(self._cholesky.diagonal()).sum() if point.fluctuations else 0.0
        return float(self._pull / self._share * misfit / 2 + volume)

    def gradient(self) -> Array:
        """Of `energy`."""
        gradient: Array = (self._X.T * self.k.astype(self._X.dtype)) @ self._slope
        gradient *= -self._pull * self.overlap
        if self._point.fluctuations:
            weighted = (self._share * self._inverse).astype(self._X.dtype)
            gradient += self._X.T @ (weighted @ self.activity * self._slope)
        return gradient

    def observe(self, X_test: Array) -> Values:
        point, prior = self._point, self._point.layer_sigma[1] ** 2
        test = point.activation.in_place(X_test @ self.particles)[0]
        f_test = test @ self.overlap * self._share
        squares = np.square(self.particles).sum(axis=0, dtype=float)
        q = 1 + self._pull * np.square(self.overlap).mean(dtype=float)
        values = {"f": np.concatenate([self._share * self.products @ self.k, f_test])}
        if point.fluctuations:  # given the particles, the readout is Gaussian
            fitted = 1 - point.T * self._inverse.diagonal()
            activity, test = self.activity.astype(float), test.astype(float)
            cross = self._share * activity @ test.T
            explained = np.vecdot(cross.T, self._solve(cross).T) if len(test) else 0.0
            of_test = np.maximum(self._share * np.vecdot(test, test) - explained, 0)
            values["f_variance"] = np.concatenate([point.T * fitted, of_test]) / point.chi
            q -= fitted.sum() / point.N
        return values | {
            "q": q,
            "readout_norm": q * prior,
            "weight_variance": np.array([squares.mean() / len(self.particles), q * prior]),
            "largest_share": squares.max() / squares.sum(),
        }


@dataclass
class ParticleState:
    particles: Array
    energies: Array
    step: int = 0


class ParticleChains(Chains):
    """With `fluctuations` there is one cloud of N particles, which is the finite network.

    They move as the collapsed sampler's hidden layer does.
    """

    def __init__(self, point: Point, data: Dataset, count: int) -> None:
        self._point, self._data, self._task = point, data, teacher_task(point, data)
        self._key, self._streams, d = point.noise_key(), np.arange(point.replicas), point.dataset.d
        sigma, smaller = point.layer_sigma, count // SMALLER_BY
        super().__init__(point.replicas, math.sqrt(point.T) / sigma[0])
        self._prior = WideNetwork.of(point).matrix("hidden", data.X)
        self._parts, self._mixing = [slice(0, count)], [1.0]
        if not point.fluctuations:
            self._parts.append(slice(count, count + smaller))
            self._mixing = [count / (count - smaller), -smaller / (count - smaller)]

        # In float32 the rounding of the kernel must stay far below the ridge.
        size = max(math.prod(sigma) * linalg.norm(data.X) / math.sqrt(d), np.ptp(data.y))
        is_enough = 1e-2 * size < math.sqrt(point.T) < 1e10 and min(sigma) > 1e-6
        self._dtype = "float32" if is_enough else "float64"
        self._X, self._X_test = (
            (x / math.sqrt(d)).astype(self._dtype) for x in (data.X, data.X_test)
        )
        self._shape = (d, self._parts[-1].stop)
        particles = sigma[0] * self._normals(Stream.INITIAL, 0, range(self.count))
        with np.errstate(all="ignore"):
            energies = np.array([self._energy(own) for own in particles])
        if not np.isfinite(energies).all():
            raise Diverged(
                "The particles' kernel overflows, or is singular within rounding. "
                "Use a larger T or a smaller sigma, or normalize."
            )
        self.state = ParticleState(particles, energies)

    def clouds(self, particles: Array, rounding: float = 0.0) -> list[Cloud]:
        return [
            Cloud(self._point, self._data, self._X, particles[:, part], rounding)
            for part in self._parts
        ]

    def advance(self, budget: int, dt: float) -> None:
        """Kinks pin heavy particles, so the warm-up merges them by steps too long for the test."""
        point, tuning, squares = (
            self._point,
            self.tuning,
            np.square(self.state.particles).mean(axis=1),
        )
        is_pinned = point.activation.has_kink and squares.max() > _HEAVY * point.layer_sigma[0] ** 2
        is_early = tuning.steps < min(0.45 * budget, _ROUGH_STEPS, budget - _ROUGH_MOVE)
        if not (is_pinned and is_early and tuning.allowance and tuning.length == FULL_LENGTH):
            return super().advance(budget, dt)
        move = tuning.take(self.move, _ROUGH_MOVE, tuning.step_size, _ROUGH_ALLOWANCE)
        heat = np.nan_to_num(move.kinetic_after / move.kinetic_before, nan=math.inf).max()
        tuning.step_size *= float(np.clip(_ROUGH_HEAT / heat, 0.1, 2)) ** 0.25
        return None

    def move(self, steps: int, angle: float, allowance: float) -> Move:
        chains = [range(chain, chain + 1) for chain in range(self.count)]
        move = move_blocks(partial(self._move, steps, angle, allowance), chains)
        self.state.step += 1
        return move

    def _normals(self, stream: Stream, step: int, block: range) -> Array:
        own = normals(self._key, stream, step, self._streams[rows(block)], *self._shape)
        return own.astype(self._dtype, copy=False)

    def _energy(self, particles: Array) -> float:
        return sum(cloud.energy() for cloud in self.clouds(particles))

    def _move(self, steps: int, angle: float, allowance: float, block: range) -> Move:
        state, chain, sigma = self.state, block.start, self._point.layer_sigma[:1]
        speed = sigma[0] * math.sqrt(np.vecdot(self._X, self._X).mean())
        rounding = ROUNDING * angle * speed * self._point.activation.has_kink

        def gradient(weights: Weights) -> Weights:
            return [np.hstack([x.gradient() for x in self.clouds(weights[0][0], rounding)])[None]]

        start = [state.particles[rows(block)]], [self._normals(Stream.STEPS, state.step, block)]
        proposal = propose(*start, gradient, sigma, steps, angle)
        energy = self._energy(particles := proposal.weights[0][0])
        threshold = thresholds(self._key, state.step, self._streams[rows(block)])
        move = metropolis(proposal, energy - state.energies[rows(block)], threshold, allowance)
        if move.accepted[0]:
            state.particles[chain], state.energies[chain] = particles, energy
        return move

    def measure(self, kernels: KernelSums | None, groups: Array) -> Values:
        each_chain = []
        for chain, particles in enumerate(self.state.particles):
            clouds = self.clouds(particles)
            each = [self._observe_cloud(cloud) for cloud in clouds]
            row = {name: self._extrapolate([x[name] for x in each]) for name in each[0]}
            row["largest_share"] = each[0]["largest_share"]
            row["largest_share_smaller"] = each[-1]["largest_share"]
            each_chain.append(row)
            if kernels is not None:
                hidden = self._extrapolate([x.products / x.particles.shape[1] for x in clouds])
                kinds = hidden[None], (hidden - self._prior)[None]
                kernels.add_kernels(kinds, groups[chain : chain + 1])
        values = {name: np.array([row[name] for row in each_chain]) for name in each_chain[0]}
        return values | {"fit": fit(values["f"][:, : len(self._data.y)], self._data.y)}

    def _observe_cloud(self, cloud: Cloud) -> Values:
        values = cloud.observe(self._X_test)
        if self._task is not None:  # the mean predictor is a mean-field network of width M
            task = replace(self._task, N=cloud.particles.shape[1], gamma=1.0)
            readout = self._point.layer_sigma[1] ** 2 * cloud.overlap
            of_network = network_observables(task, [cloud.particles.T[None], readout[None]])
            values |= {name: value[0] for name, value in of_network.items()}
        return values

    def _extrapolate(self, values: list[Array]) -> Array:
        return np.asarray(sum(w * x for w, x in zip(self._mixing, values, strict=True)))
