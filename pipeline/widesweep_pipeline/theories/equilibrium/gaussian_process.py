"""Gaussian process regression with a rescaled kernel, [RRSH] Eqs. 17-18.

The prior covariance of f is (Q K + sigma_bias^2)/chi, where Q mixes the outputs and leaves the
readout's bias alone. The label noise is T/chi: unlike in the paper, chi divides both.
"""

import math
from typing import NamedTuple

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.kernels.spectrum import Spectrum
from widesweep_pipeline.machine.compilation import compiled

_ONE_PASS_FROM = 300  # inputs; from here a point mostly waits for the eigenvectors to be read
_NO_BIAS = np.zeros(1)


class Labels(NamedTuple):
    """The labels along the eigenvectors from some index on, and what those before it tell.

    K is zero along the earlier ones, so they tell only of the readout's bias, whatever Q is.
    """

    values: Array
    """Less `bias_mean`; shape (outputs, eigenvectors)."""
    ones: Array
    """The constant function along the same eigenvectors."""
    bias_mean: Array
    bias_variance: float
    """Times chi."""
    log_evidence: float
    """The part that does not depend on Q. At T = 0 a singular K leaves the labels no density."""


def split_labels(spectrum: Spectrum, start: int, T: float, chi: float, sigma_bias: float) -> Labels:
    P, prior = len(spectrum.labels), sigma_bias**2
    labels, ones = spectrum.labels.reshape(P, -1).T, spectrum.ones[:start]
    mean, variance, overlap = np.zeros(len(labels)), prior, prior * float(ones @ ones)
    if max(overlap, T) > spectrum.rounding and overlap:
        mean, variance = labels[:, :start] @ ones * prior / (T + overlap), prior * T / (T + overlap)
    labels = labels - mean[:, None] * spectrum.ones

    cost = labels.size * math.log(2 * math.pi / chi)
    if start and T:
        cost += len(labels) * (start * math.log(T) + math.log1p(overlap / T))
        cost += chi * (np.square(labels[:, :start]).sum() / T + mean @ mean / (prior or 1))
    elif start:
        cost = math.nan
    return Labels(labels[:, start:], spectrum.ones[start:], mean, variance, -cost / 2)


class _Modes(NamedTuple):
    """The eigenvectors of Q combine the outputs into independent modes, the last axis but one."""

    rotation: Array | None
    q: Array
    inverse: Array
    k: Array
    """The discrepancy over T."""
    bias_shift: Array
    bias_variance: Array
    energy: Array


class Process:
    """Functions of Q, of shape (..., outputs, outputs). A 1 by 1 Q serves every output."""

    def __init__(self, spectrum: Spectrum, T: float, chi: float = 1, sigma_bias: float = 0) -> None:
        self.spectrum, self.T, self.chi, self._has_bias = spectrum, T, chi, sigma_bias > 0
        self.eigenvalues = spectrum.eigenvalues[spectrum.support]
        self.labels = split_labels(spectrum, spectrum.support.start, T, chi, sigma_bias)
        self.size = len(self.labels.values)
        self.numbers_per_Q = self.size * (len(spectrum.labels) + len(spectrum.cross))
        self._known: dict[float, _Modes] = {}

    def _modes(self, Q: Array) -> _Modes:
        """Those of a number are kept, as its action, posterior and observables all need them."""
        if Q.shape != (1, 1):
            return self._solve(Q)
        if (q := Q.item()) not in self._known:
            self._known = {q: self._solve(Q.copy())}
        return self._known[q]

    def _solve(self, Q: Array) -> _Modes:
        z, ones, _, prior, _ = self.labels
        rotation, q = None, Q
        if Q.shape[-1] > 1:
            q, rotation = np.linalg.eigh(Q)
            q, z = np.maximum(q, 0)[..., None], rotation.mT @ z
        inverse = 1 / (q * self.eigenvalues + self.T)
        k, terms = inverse * z, -np.log(inverse).sum(axis=-1)
        shift = variance = _NO_BIAS
        if prior:
            gain = prior * (inverse @ ones**2)
            variance = prior / (1 + gain[..., None])
            shift = variance * (k @ ones)[..., None]
            k, terms = inverse * (z - shift * ones), terms + np.log1p(gain)
        energy = (terms + self.chi * np.vecdot(k, z)).sum(axis=-1) / 2
        return _Modes(rotation, q, inverse, k, shift, variance, energy)

    def energy(self, Q: Array) -> Array:
        """`labels.log_evidence` less the log density of the labels."""
        return self._modes(Q).energy

    def slopes(self, Q: Array) -> tuple[Array, Array, Array]:
        """The energy, and the two positive matrices whose difference is twice its gradient."""
        modes = self._modes(Q)
        assert modes.rotation is not None
        by_bias = modes.bias_variance * np.square(modes.inverse * self.labels.ones)
        traces, k = (modes.inverse - by_bias) @ self.eigenvalues, modes.rotation @ modes.k
        fitted = (modes.rotation * traces[..., None, :]) @ modes.rotation.mT
        return modes.energy, fitted, self.chi * (k * self.eigenvalues) @ k.mT

    def coefficients(self, Q: Array) -> Array:
        """The mean predictor is its bias plus K(x, X) V times these, over all eigenvectors V."""
        modes = self._modes(Q)
        return _as_outputs(self._coefficients(modes)[0], modes.rotation, self.spectrum)

    def _coefficients(self, modes: _Modes, start: int = 0) -> tuple[Array, Array]:
        """For the labels of each mode, and the factor that gives them for any other labels."""
        spectrum = self.spectrum
        z = spectrum.labels.reshape(len(spectrum.labels), -1)[start:].T
        if self._has_bias:
            z = z - self.labels.bias_mean[:, None] * spectrum.ones[start:]
        z = z if modes.rotation is None else modes.rotation.mT @ z
        inverse = modes.inverse
        if unsupported := spectrum.support.start - start:
            null = np.where(modes.q * spectrum.rounding < self.T, 1 / (self.T or 1), 0)
            inverse = np.concatenate([np.repeat(null, unsupported, axis=-1), inverse], axis=-1)
        gain = modes.q * inverse
        return gain * (z - modes.bias_shift * spectrum.ones[start:] if self._has_bias else z), gain

    def posterior(self, Q: Array, *, variance: bool = True) -> Values:
        """The mean and the variance of f; shape (..., samples[, outputs])."""
        spectrum, modes, start = self.spectrum, self._modes(Q), self.spectrum.first_seen
        coefficients, gain = self._coefficients(modes, start)
        eigenvalues, ones = spectrum.eigenvalues[start:], spectrum.ones[start:]
        parts = {
            "train": (spectrum.eigenvectors[:, start:], eigenvalues),
            "test": (spectrum.cross[:, start:], 1.0),
        }
        offset = self.labels.bias_mean[:, None]
        offset = offset if modes.rotation is None else modes.rotation.mT @ offset
        values = {}
        for name, (basis, factor) in parts.items():
            if name == "train" and variance:
                mean, spread = _on_training_inputs(factor * coefficients, factor * gain, spectrum)
            else:
                mean = _expand(factor * coefficients, basis)
            if self._has_bias:
                mean += modes.bias_shift + offset
            values[f"f_{name}"] = _as_outputs(mean, modes.rotation, spectrum)
            if not variance:
                continue
            if name == "train":
                spread *= self.T
            else:
                explained = _expand(gain, spectrum.squared_cross[:, start:])
                spread = modes.q * np.maximum(spectrum.test_diagonal - explained, 0)
            if self.labels.bias_variance:
                spread += modes.bias_variance * np.square(1 - _expand(factor * gain * ones, basis))
            shares = None if modes.rotation is None else np.square(modes.rotation)
            spread = np.divide(spread, self.chi, out=np.empty_like(mean))
            values[f"var_{name}"] = _as_outputs(spread, shares, spectrum)
        return values


def _expand(coefficients: Array, basis: Array) -> Array:
    """One matrix product, whatever the leading axes."""
    if coefficients.ndim == 2:
        return np.asarray(coefficients @ basis.T)
    *leading, size = coefficients.shape
    flat = coefficients.reshape(math.prod(leading), size) @ basis.T
    return np.asarray(flat.reshape(*leading, len(basis)))


def _on_training_inputs(means: Array, spreads: Array, spectrum: Spectrum) -> tuple[Array, Array]:
    """`means` expanded in the last eigenvectors, and `spreads` in their squares."""
    vectors, start = spectrum.eigenvectors, spectrum.first_seen
    if means.size > means.shape[-1] or len(vectors) < _ONE_PASS_FROM:
        squares = spectrum.squared_eigenvectors[:, start:]
        return _expand(means, vectors[:, start:]), _expand(spreads, squares)
    mean, spread = np.empty((2, *means.shape[:-1], len(vectors)))
    _both_products(vectors, means.ravel(), spreads.ravel(), mean.ravel(), spread.ravel())
    return mean, spread


@compiled
def _both_products(
    vectors: Array, means: Array, spreads: Array, mean: Array, spread: Array
) -> None:
    for row in range(len(vectors)):
        entries, first, second = vectors[row, len(vectors) - means.size :], 0.0, 0.0
        for k in range(means.size):
            first += entries[k] * means[k]
            second += entries[k] * entries[k] * spreads[k]
        mean[row], spread[row] = first, second


def _as_outputs(modes: Array, mixing: Array | None, spectrum: Spectrum) -> Array:
    outputs = modes if mixing is None else mixing @ modes
    return outputs.mT if spectrum.labels.ndim > 1 else outputs[..., 0, :]
