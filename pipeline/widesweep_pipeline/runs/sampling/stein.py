"""A control variate for the mean predictor: a quantity of mean zero that shares its noise.

Let w be a first-layer neuron in units of its prior, z = w.x its preactivation, s = |x|, and E the
loss over T. Integration by parts in w (Stein's identity) shows that for any function F

    z F - x.grad F + F x.grad E

has the mean zero in the posterior. Take F = delta(x) psi(z), where delta is about the derivative of
f(x) by that neuron's activity, and psi solves z psi - s^2 psi' = phi - <phi>. Summed over the
neurons, the first two terms are then nearly all the noise of f(x). No approximation in delta or psi
can make a bias, since their derivatives are taken exactly. The readout is averaged out.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.ensembles.ensemble import Ensemble
from widesweep_pipeline.fused.rows import stein_terms
from widesweep_pipeline.networks.activations import Activation
from widesweep_pipeline.networks.snapshot import Snapshot
from widesweep_pipeline.steppers.readout import GaussianReadout, ReadoutProblem

_NODES, _REACH = 12, 7  # for each standard deviation of a preactivation, and how many of those


class Solution:
    """psi for each input, whose preactivations have this variance in the prior."""

    def __init__(self, activation: Activation, variance: Array, dtype: str) -> None:
        spread = np.sqrt(np.where(variance > 0, variance, 1.0))[:, None]
        t = np.arange(-(_REACH + 1) * _NODES, (_REACH + 1) * _NODES + 1) / _NODES
        (phi, slope), gaussian = activation(spread * t), np.exp(-t * t / 2)
        phi *= variance[:, None] > 0  # no weight moves the preactivation of a zero input
        self.mean, self.mean_square, mean_slope = np.average([phi, phi**2, slope], 2, gaussian)
        terms, self.mean_slope = (phi - self.mean[:, None]) * gaussian, float(mean_slope.mean())
        # The trapezoidal rule from the nearer end, so that nothing cancels in the tails
        below, above = terms.cumsum(axis=1), terms[:, ::-1].cumsum(axis=1)[:, ::-1]
        integral = np.where(t < 0, terms / 2 - below, above - terms / 2) / _NODES
        table = (integral / gaussian / spread)[:, _NODES:-_NODES]
        self._table = np.pad(table.astype(dtype), [(0, 0), (1, 1)], mode="edge")
        self.spread = spread.astype(dtype)

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """psi, and z psi - s^2 psi'."""
        psi, image = np.empty((2, *z.shape), z.dtype)
        stein_terms(self._table, self.spread[:, 0], _NODES, z, psi, image)
        return psi, image


@dataclass
class Regression:
    """Of the sum on any input, on that on the training inputs. Any matrix keeps the mean zero."""

    kernel: Array
    matrix: Array
    networks: int = 0
    """Over which the kernel is summed."""


class Stein(ABC):
    """stein_sums.py has one for a single hidden layer, and one for more."""

    neurons_per_sample: ClassVar[int]
    """From which the kernel of the regression is known well enough."""

    def __init__(self, top: ReadoutProblem, ensemble: Ensemble, dtype: str) -> None:
        model, network, self._dtype = ensemble.model, top.network, dtype
        self._top, self._ensemble, self._P = top, ensemble, (P := len(ensemble.X))
        X = ensemble.span.inputs * network.scales[0]
        self._X, x = X.astype(dtype), (model.sigma[0] * X[:, : ensemble.span.rank]).astype(dtype)
        count, rank = x.shape
        self._overlaps = [x @ x[:P].T] if rank * (count + P) > count * P else [x[:P].T, x]
        """The factors of x.x', in the order in which they are applied."""
        self._solutions = [Solution(model.activation, model.sigma[0] ** 2 * np.vecdot(X, X), dtype)]
        for sigma, constant in zip(model.sigma[1:-1], network.constants[1:], strict=False):
            variance = sigma**2 * (self._solutions[-1].mean_square + constant**2)
            self._solutions.append(Solution(model.activation, variance, dtype))
        self.draws_to_fit = math.ceil(self.neurons_per_sample * P / model.N / ensemble.replicas)
        self.regression = Regression(np.zeros((count, P)), np.zeros((count, P), dtype))

    def fit(self) -> None:
        """Add the present networks to the kernel by which the sum responds to the residuals."""
        own, P, top = self.regression, self._P, self._top
        for snapshot in self._ensemble.snapshots(math.inf):
            features = top.features(snapshot, self._dtype)
            tangent, of_readout = (x.sum(axis=0) for x in self._kernels(snapshot, features))
            own.kernel += top.network.scales[-1] ** 2 * self._all_overlaps() * tangent + of_readout
            own.networks += len(features)
        kernel = own.kernel / own.networks
        if np.isfinite(kernel).all():
            ridge = max(top.ridge, 10 * float(np.finfo(self._dtype).eps) * np.abs(kernel).max())
            own.matrix[...] = np.linalg.solve((kernel[:P] + ridge * np.eye(P)).T, kernel.T).T

    def forget(self) -> None:
        self.regression.kernel[...], self.regression.networks = 0, 0

    @abstractmethod
    def observe(
        self, snapshot: Snapshot, readout: GaussianReadout, f: Array, *, costly: bool
    ) -> Values:
        """`f_controlled`, and what else the control gives. `f` is averaged over the readout."""

    @abstractmethod
    def _kernels(self, snapshot: Snapshot, features: Array) -> tuple[Array, Array]:
        """F times the derivative of f by a preactivation, and what the readout adds to that."""

    def _control(self, sums: list[Array]) -> Array:
        """From each output's sum over the neurons; (networks, inputs, outputs)."""
        own = self._top.network.scales[-1] * np.stack(sums, axis=2)
        return np.asarray(own - self.regression.matrix @ own[:, : self._P])

    def _all_overlaps(self) -> Array:
        return reduce(np.matmul, self._overlaps[::-1])

    def _moments(self, readout: GaussianReadout) -> tuple[Array, Array, Array]:
        """A^-1 y, the mean readout, and B = A^-1 H. The readout's covariance is 1 - H^T B."""
        v, N = self._on_samples(readout.dual.astype(self._dtype)), self._ensemble.model.N
        return v, readout.mean[..., :N].astype(self._dtype), readout.inverse @ readout.features

    def _on_samples(self, vectors: Array) -> Array:
        basis = self._top.basis
        return vectors if basis is None else basis.astype(self._dtype) @ vectors

    def _preactivations(self, snapshot: Snapshot) -> tuple[list[Array], list[Array]]:
        """Of each hidden layer, and their slopes: of the last, only on the training inputs."""
        network, (first, *inner, _) = self._top.network, snapshot.layers
        each, slopes = [self._X @ first.mT.astype(self._dtype, copy=False)], []
        for index, layer in enumerate(inner, 1):
            value, slope = network.activation(each[-1])
            below = network.with_constant(value * network.scales[index], index)
            each.append(below @ layer.mT.astype(self._dtype, copy=False))
            slopes.append(slope)
        return each, [*slopes, network.activation(each[-1][:, : self._P])[1]]

    def _backward(self, derivative: Array, slopes: list[Array], upper: list[Array]) -> Array:
        """From one by the last hidden activities, to that by the first preactivations."""
        signal = derivative * slopes[-1]
        for layer, slope in zip(upper[::-1], slopes[-2::-1], strict=True):
            signal = (signal @ layer) * slope[:, : self._P]
        return np.asarray(signal)

    def _gradient(self, derivative: Array, slopes: list[Array], upper: list[Array]) -> Array:
        """x.grad for each input and neuron, from a derivative by the last hidden activities."""
        signal = self._backward(derivative, slopes, upper)
        for factor in self._overlaps:
            signal = factor @ signal
        return np.asarray(signal)

    def _along_inputs(
        self, F: Array, force: Array, slopes: list[Array], upper: list[Array]
    ) -> Array:
        scale = self._top.network.scales[-1]
        return np.asarray(scale * np.vecdot(F, self._gradient(force, slopes, upper)))


def controlled(plain: Array, control: Array) -> Array:
    """The mean in each independent group, less its control times a weight; (groups, entries).

    The weight is fitted to the other groups, so it makes no bias, and is zero where it cannot help.
    """
    if (groups := len(plain)) < 4 or not np.isfinite(control).all():
        return plain
    offsets = control - control.mean(axis=0)
    terms = np.vecdot(offsets, [plain - plain.mean(axis=0), offsets])
    products, squares = terms.sum(axis=1, keepdims=True) - terms * groups / (groups - 1)
    weights = np.clip(products, 0, 2 * squares) / np.where(squares > 0, squares, np.inf)
    return np.asarray(plain - weights[:, None] * control)
