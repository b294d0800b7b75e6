"""A control variate for the mean predictor: a quantity of mean zero that shares its noise.

Let w be a first-layer neuron in units of its prior, z = w.x its preactivation, s = |x|, and E the
loss over T. Integration by parts in w (Stein's identity) shows that for any function F

    z F - x.grad F + F x.grad E

has the mean zero in the posterior. Take F = delta(x) psi(z), where delta is about the derivative of
f(x) by that neuron's activity, and psi solves z psi - s^2 psi' = phi - <phi>. Summed over the
neurons, the first two terms are then nearly all the noise of f(x). No approximation in delta or psi
can make a bias, since their derivatives are taken exactly. The readout is averaged out.

The same identity for f F shows that the covariance of f with the control is the mean of F x.grad f.
That has little noise, so f times the control, less this, is a control for the square of f.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from widesweep_pipeline.arrays import Array
from widesweep_pipeline.ensembles.ensemble import Ensemble
from widesweep_pipeline.fused.rows import stein_terms
from widesweep_pipeline.machine.noise import Stream
from widesweep_pipeline.networks.activations import Activation
from widesweep_pipeline.networks.network import by_output
from widesweep_pipeline.networks.snapshot import Snapshot
from widesweep_pipeline.steppers.readout import GaussianReadout, ReadoutProblem

_NODES, _REACH = 12, 7  # for each standard deviation of a preactivation, and how many of those
_FIRST_PROBE = 2**51  # beyond the steps of any chain
# Neurons for each sample, from which the kernel is known well enough: in one layer, and in several
_SHALLOW_FEATURES, _DEEP_FEATURES = 16, 64
_READOUT_SHARE = 0.15  # of its kernel, in a deep network. The noise is the same from 0.1 to 0.3.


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


class Stein:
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
        self.is_shallow = len(model.widths) == 1
        features = _SHALLOW_FEATURES if self.is_shallow else _DEEP_FEATURES
        self.draws_to_fit = math.ceil(features * P / model.N / ensemble.replicas)
        self.regression = Regression(np.zeros((count, P)), np.zeros((count, P), dtype))

    def fit(self) -> None:
        """Add the present networks to the kernel by which the sum responds to the residuals."""
        own, P, top = self.regression, self._P, self._top
        for snapshot in self._ensemble.snapshots(math.inf):
            features = top.features(snapshot, self._dtype)
            of_depth = self._shallow_kernels if self.is_shallow else self._deep_kernels
            tangent, of_readout = (x.sum(axis=0) for x in of_depth(snapshot, features))
            own.kernel += top.network.scales[-1] ** 2 * self._all_overlaps() * tangent + of_readout
            own.networks += len(features)
        kernel = own.kernel / own.networks
        if np.isfinite(kernel).all():
            ridge = max(top.ridge, 10 * float(np.finfo(self._dtype).eps) * np.abs(kernel).max())
            own.matrix[...] = np.linalg.solve((kernel[:P] + ridge * np.eye(P)).T, kernel.T).T

    def forget(self) -> None:
        self.regression.kernel[...], self.regression.networks = 0, 0

    def __call__(self, snapshot: Snapshot, readout: GaussianReadout) -> Array:
        """The control variate, in the shape of f."""
        of_depth = self._shallow if self.is_shallow else self._deep
        sums = self._top.network.scales[-1] * np.stack(of_depth(snapshot, readout), axis=2)
        return np.reshape(sums - self.regression.matrix @ sums[:, : self._P], snapshot.f.shape)

    def covariance(self, snapshot: Snapshot, readout: GaussianReadout) -> Array:
        """Of f with the control on the test inputs, for one hidden layer. It is F x.grad f."""
        P, features = self._P, self._top.features(snapshot, self._dtype)[:, self._P :]
        (z,), (slope,) = self._preactivations(snapshot)
        (own,), (v, mean, B) = self._solutions, self._moments(readout)
        b, overlaps, each = self.regression.matrix[P:], self._all_overlaps(), []
        psi, test_slope = own(z)[0], self._top.network.activation(z[:, P:])[1]
        # By a training activity, f has the derivative v rest - beta a.
        beta = B @ features.mT
        rest = (features - beta.mT @ readout.features)[..., : z.shape[2]]
        beta = self._on_samples(beta).mT
        for c, a in enumerate(np.split(mean, mean.shape[1], axis=1)):
            field = psi * a
            tangent = overlaps * ((weighted := field * a) @ slope.mT)
            field *= self._gradient(v[..., c, None], [slope], [])
            each.append(
                own.spread[P:, 0] ** 2 * np.vecdot(weighted[:, P:], test_slope)
                - np.vecdot(b * overlaps[P:], test_slope @ weighted[:, :P].mT)
                - np.vecdot(beta, tangent[:, P:] - b @ tangent[:, :P])
                + np.vecdot(rest, field[:, P:] - b @ field[:, :P])
            )
        return self._top.network.scales[-1] ** 2 * np.stack(each, axis=2).reshape(len(z), -1)

    def _shallow_kernels(self, snapshot: Snapshot, features: Array) -> tuple[Array, Array]:
        """F times the derivative of f by a preactivation, and what the readout adds to that."""
        top, ((z,), (slopes,)) = self._top, self._preactivations(snapshot)
        readout, (own,), N = top.given(features), self._solutions, z.shape[2]
        leverage = (readout.features * (readout.inverse @ readout.features)).sum(axis=1)
        squares = (np.square(readout.mean).mean(axis=1) + 1 - leverage)[:, None, :N]
        means = top.network.scales[-1] * own.mean[:, None] * features[:, None, : self._P, :N].sum(3)
        tangent = (own(z)[0] * squares.astype(z.dtype)) @ slopes.mT
        return tangent, means + top.network.constants[-1] ** 2

    def _deep_kernels(self, snapshot: Snapshot, features: Array) -> tuple[Array, Array]:
        ((z, second, *_), slopes), upper = self._preactivations(snapshot), self._upper(snapshot)
        a = by_output(snapshot.upper[-1])[:, :1].astype(z.dtype) / self._ensemble.model.sigma[-1]
        delta = (self._solutions[1](second)[0] * self._pulled(a, upper)) @ upper[0]
        tangent = (self._solutions[0](z)[0] * delta) @ self._backward(a, slopes, upper).mT
        return tangent, _READOUT_SHARE * features @ features[:, : self._P].mT

    def _shallow(self, snapshot: Snapshot, readout: GaussianReadout) -> list[Array]:
        """The sum over the neurons for each output. delta is the readout."""
        (z,), slopes = self._preactivations(snapshot)
        (psi, image), (v, mean, B) = self._solutions[0](z), self._moments(readout)
        variance = 1 - np.einsum("rpn,rpn->rn", readout.features, B)[:, None, : z.shape[2]]
        B, sums = self._on_samples(B[..., : z.shape[2]]), []
        for c, a in enumerate(np.split(mean, mean.shape[1], axis=1)):
            # The mean of this output's readout times minus the derivative of E by the features
            force = np.dstack([v, v[..., c]]) @ np.concatenate([a * mean, variance], axis=1)
            force -= ((v.shape[2] + 1) * a) * B
            sums.append(np.vecdot(image, a) - self._along_inputs(psi, force, slopes, []))
        return sums

    def _deep(self, snapshot: Snapshot, readout: GaussianReadout) -> list[Array]:
        """delta has psi for the slope of the second layer, and their mean for the slopes above."""
        (z, second, *_), slopes = self._preactivations(snapshot)
        (v, mean, B), (own, above, *_) = self._moments(readout), self._solutions
        upper, scale = self._upper(snapshot), self._top.network.scales[-1]
        (psi, image), (smooth, its_image), N = own(z), above(second), mean.shape[2]
        # One random vector stands in for the covariance of the readout.
        draw = _FIRST_PROBE + self._ensemble.state.snapshots
        probe = self._ensemble.normals(Stream.PROBE, draw, snapshot.replicas, 1, B.shape[2])
        moved = B @ probe.mT
        covaried, moved = (probe - moved.mT @ readout.features)[..., :N], self._on_samples(moved)
        pulled = partial(self._pulled, upper=upper)
        force = scale * (v @ mean - v.shape[2] * self._on_samples(B[..., :N]))
        image -= psi * self._gradient(force, slopes, upper)
        bend = (second * smooth - its_image) * np.square(own.spread / above.spread)
        terms = smooth * (image @ upper[0].mT) - bend * ((psi * slopes[0]) @ np.square(upper[0]).mT)
        of_probe, sums = psi * ((smooth * pulled(probe[..., :N])) @ upper[0]), []
        for c, a in enumerate(np.split(mean, mean.shape[1], axis=1)):
            force = v[..., c, None] * covaried - moved * a
            sums.append(
                np.vecdot(terms, pulled(a)) - self._along_inputs(of_probe, force, slopes, upper)
            )
        return sums

    def _upper(self, snapshot: Snapshot) -> list[Array]:
        """The hidden layers above the first, each with its scale."""
        layers = zip(snapshot.upper[:-1], self._top.network.scales[1:], strict=False)
        return [np.asarray(layer * scale, self._dtype) for layer, scale in layers]

    def _pulled(self, readout: Array, upper: list[Array]) -> Array:
        """Down to the second layer, through the mean slopes of those above it."""
        for layer, solution in zip(upper[:0:-1], self._solutions[:1:-1], strict=True):
            readout = solution.mean_slope * readout @ layer
        return readout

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
