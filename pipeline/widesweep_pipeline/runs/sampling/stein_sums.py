"""The sums over the neurons behind the control variate of stein.py, whose notation they use."""

from functools import partial

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.machine.noise import Stream
from widesweep_pipeline.networks.network import by_output
from widesweep_pipeline.networks.snapshot import Snapshot
from widesweep_pipeline.runs.sampling.stein import Stein
from widesweep_pipeline.steppers.readout import GaussianReadout

_FIRST_PROBE = 2**51  # beyond the steps of any chain
_READOUT_SHARE = 0.15  # of its kernel, in a deep network. The noise is the same from 0.1 to 0.3.


class ShallowStein(Stein):
    """delta is the readout.

    The identity for f F shows that the covariance of f with the control is the mean of F x.grad f.
    That has little noise, so f times the control, less this, is a control for the square of f.
    """

    neurons_per_sample = 16

    def observe(
        self, snapshot: Snapshot, readout: GaussianReadout, f: Array, *, costly: bool
    ) -> Values:
        ((z,), slopes), P = self._preactivations(snapshot), self._P
        (psi, image), (v, mean, B) = self._solutions[0](z), self._moments(readout)
        variance = 1 - np.einsum("rpn,rpn->rn", readout.features, B)[:, None, : z.shape[2]]
        on_samples, sums = self._on_samples(B[..., : z.shape[2]]), []
        for c, a in enumerate(np.split(mean, mean.shape[1], axis=1)):
            # The mean of this output's readout times minus the derivative of E by the features
            force = np.dstack([v, v[..., c]]) @ np.concatenate([a * mean, variance], axis=1)
            force -= ((v.shape[2] + 1) * a) * on_samples
            sums.append(np.vecdot(image, a) - self._along_inputs(psi, force, slopes, []))
        control = self._control(sums).reshape(f.shape)
        values = {"f_controlled": f - control}
        if z.shape[1] > P:
            values["f_times_control"] = (f * control)[:, P:].reshape(len(f), -1)
        if z.shape[1] > P and costly:
            features = self._top.features(snapshot, self._dtype)[:, P:]
            beta = B @ features.mT
            rest = (features - beta.mT @ readout.features)[..., : z.shape[2]]
            terms = z, psi, slopes, v, mean, self._on_samples(beta).mT, rest
            values["f_with_control"] = self._covariance(*terms).reshape(len(f), -1)
        return values

    def _covariance(
        self,
        z: Array,
        psi: Array,
        slopes: list[Array],
        v: Array,
        mean: Array,
        beta: Array,
        rest: Array,
    ) -> Array:
        """On the test inputs. There, v rest - beta a is the derivative of f by a training h."""
        P, overlaps, each = self._P, self._all_overlaps(), []
        b, test_slope = self.regression.matrix[P:], self._top.network.activation(z[:, P:])[1]
        for c, a in enumerate(np.split(mean, mean.shape[1], axis=1)):
            F = psi * a
            tangent = overlaps * ((weighted := F * a) @ slopes[0].mT)
            F *= self._gradient(v[..., c, None], slopes, [])
            each.append(
                self._solutions[0].spread[P:, 0] ** 2 * np.vecdot(weighted[:, P:], test_slope)
                - np.vecdot(b * overlaps[P:], test_slope @ weighted[:, :P].mT)
                - np.vecdot(beta, tangent[:, P:] - b @ tangent[:, :P])
                + np.vecdot(rest, F[:, P:] - b @ F[:, :P])
            )
        return np.asarray(self._top.network.scales[-1] ** 2 * np.stack(each, axis=2))

    def _kernels(self, snapshot: Snapshot, features: Array) -> tuple[Array, Array]:
        top, ((z,), (slopes,)) = self._top, self._preactivations(snapshot)
        readout, (own,), N = top.given(features), self._solutions, z.shape[2]
        leverage = (readout.features * (readout.inverse @ readout.features)).sum(axis=1)
        squares = (np.square(readout.mean).mean(axis=1) + 1 - leverage)[:, None, :N]
        means = top.network.scales[-1] * own.mean[:, None] * features[:, None, : self._P, :N].sum(3)
        tangent = (own(z)[0] * squares.astype(z.dtype)) @ slopes.mT
        return tangent, means + top.network.constants[-1] ** 2


class DeepStein(Stein):
    """delta has psi for the slope of the second layer, and their mean for the slopes above."""

    neurons_per_sample = 64

    def observe(
        self, snapshot: Snapshot, readout: GaussianReadout, f: Array, *, costly: bool
    ) -> Values:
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
        return {"f_controlled": f - self._control(sums).reshape(f.shape)}

    def _kernels(self, snapshot: Snapshot, features: Array) -> tuple[Array, Array]:
        ((z, second, *_), slopes), upper = self._preactivations(snapshot), self._upper(snapshot)
        a = by_output(snapshot.upper[-1])[:, :1].astype(z.dtype) / self._ensemble.model.sigma[-1]
        delta = (self._solutions[1](second)[0] * self._pulled(a, upper)) @ upper[0]
        tangent = (self._solutions[0](z)[0] * delta) @ self._backward(a, slopes, upper).mT
        return tangent, _READOUT_SHARE * features @ features[:, : self._P].mT

    def _upper(self, snapshot: Snapshot) -> list[Array]:
        """The hidden layers above the first, each with its scale."""
        layers = zip(snapshot.upper[:-1], self._top.network.scales[1:], strict=False)
        return [np.asarray(layer * scale, self._dtype) for layer, scale in layers]

    def _pulled(self, readout: Array, upper: list[Array]) -> Array:
        """Down to the second layer, through the mean slopes of those above it."""
        for layer, solution in zip(upper[:0:-1], self._solutions[:1:-1], strict=True):
            readout = solution.mean_slope * readout @ layer
        return readout
