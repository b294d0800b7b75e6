"""What a network has learned of a single-index teacher v, with s = v.x.

R_p = E[f He_p(s)] / E[y He_p(s)] over standard normal inputs, [RRSH] section 3.1. He_p are the
probabilists' polynomials. The inputs are integrated out: a test set would be far too noisy.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.networks.activations import PIECEWISE_LINEAR, Activation
from widesweep_pipeline.observables import neuron_sums
from widesweep_pipeline.observables.error_bars import (
    jackknife_variance,
    skew_factor,
    student_factor,
)
from widesweep_pipeline.outputs import BINS, Output, declare
from widesweep_pipeline.point import Point

TEACHER_READS = ("N", "gamma", "activation", "layer_sigma", "histogram_limit")
"""What `teacher_task` reads of a point."""
RATIOS = ("R1", "R2", "R3")
VARIANCES = ("variance_along", "variance_across")
HISTOGRAMS = ("weight_histogram", "weight_histogram_across")
TEACHER_OBSERVABLES = (*RATIOS, *VARIANCES, *HISTOGRAMS)
"""What `network_observables` gives."""
_LARGEST_TABULATED_STD = 100.0
_UNIT_EDGES = np.linspace(-1, 1, BINS + 1)
_UNIT_CENTRES = (_UNIT_EDGES[1:] + _UNIT_EDGES[:-1]) / 2


def declare_teacher(*, sampled: bool = False) -> tuple[Output, ...]:
    averages = declare(*TEACHER_OBSERVABLES, "variance_ratio", sampled=sampled)
    return averages + declare("bin_centre")


@dataclass(frozen=True, eq=False)
class Task:
    teacher: Array
    target_moments: Array
    """E[y He_p(s)] for p = 1, 2, 3; NaN where the target has no such component."""
    bin_edges: Array
    activation: Activation
    N: int
    gamma: float

    @property
    def bin_centre(self) -> Array:
        return np.asarray(self.bin_edges[-1] * _UNIT_CENTRES)

    def ratios(self, moments: Array) -> Values:
        """R1, R2 and R3 from E[f He_p(s)], which has p last."""
        return dict(zip(RATIOS, (moments / self.target_moments).T, strict=True))


def teacher_task(point: Point, data: Dataset) -> Task | None:
    """None without a teacher, and for networks that the formulas here do not cover."""
    extras = (vars(point).get(name) for name in ("sigma_bias", "architecture", "subtract_initial"))
    if data.teacher is None or data.y.ndim > 1 or any(extras) or point.network:
        return None
    epsilon = point.dataset.epsilon or math.nan
    if point.dataset.link == "he3":
        target_moments = np.array([1, math.nan, 6 * epsilon])
    else:
        target_moments = np.array([1, epsilon * math.sqrt(2 / math.pi), math.nan])
    limit = point.histogram_limit
    if limit == "auto":  # four standard deviations of a fully adapted layer, [RRSH] Eq. 53
        first, readout = point.layer_sigma[0], point.layer_sigma[-1]
        adapted = 2 * math.sqrt(point.dataset.d * point.chi / point.N) * first / readout
        limit = 4 * math.sqrt(first**2 + adapted)
    edges = limit * _UNIT_EDGES
    return Task(data.teacher, target_moments, edges, point.activation, point.N, point.gamma)


def network_observables(task: Task, weights: Sequence[Array], *, histograms: bool = True) -> Values:
    """Ratios, weight variances and histograms of each network, which is the first axis.

    `weights` holds the hidden layers, (networks, width, fan_in), then the readout, (networks, N).
    One linear hidden layer may come as any factor of its Gram matrix, with fewer than N rows.
    """
    first = weights[0]
    _, rows, d = first.shape
    width = task.N if len(weights) == 2 else rows
    along, squares, across = np.zeros((3, len(first), rows))
    neuron_sums.project(np.ascontiguousarray(first.mT), task.teacher, along, squares, across)
    variance_along = np.vecdot(along, along) / width
    variance_across = (squares.sum(axis=1) / width - variance_along) / (d - 1 or math.nan)

    if task.activation.name == "linear":
        moments = _linear_moments(along, weights[1:], d)
    elif len(weights) == 2:
        moments = _shallow_moments(task.activation, along, squares, weights[1], d)
    else:
        networks = zip(*weights, strict=True)
        moments = np.array([_deep_moments(task, network) for network in networks])

    values = task.ratios(moments * float(task.N) ** -task.gamma)
    values |= {"variance_along": variance_along, "variance_across": variance_across}
    if histograms and rows == width:
        values["weight_histogram"] = _histogram(task, along)
        values["weight_histogram_across"] = _histogram(task, across if d > 1 else across * np.nan)
    elif histograms:
        values["weight_histogram"] = _rotated_histogram(task, variance_along)
        values["weight_histogram_across"] = _rotated_histogram(task, variance_across)
    return values


def variance_ratio(groups: Values) -> Values:
    """With its error, from independent groups along the first axis."""
    along, across = groups["variance_along"], groups["variance_across"]
    with np.errstate(invalid="ignore", divide="ignore"):  # weights may start at exactly zero
        left_out = (along.sum(axis=0) - along) / (across.sum(axis=0) - across)
        ratio = along.sum(axis=0) / across.sum(axis=0)
        error = np.sqrt(jackknife_variance(left_out))
    error = error * skew_factor(error, ratio) * student_factor(len(along))
    return {"variance_ratio": ratio, "variance_ratio_sem": error}


def mean_histogram(name: str, groups: Array) -> Values:
    """A bin that stayed empty may not be so: it gets the least error of those that were hit."""
    error = groups.std(axis=0) * student_factor(len(groups)) / math.sqrt(len(groups) - 1 or 1)
    least = np.where(error > 0, error, error.max(axis=-1, keepdims=True)).min(-1, keepdims=True)
    return {name: groups.mean(axis=0), f"{name}_sem": np.hypot(error, least)}


def gaussian_observables(task: Task, moments: Array, along: float, across: float) -> Values:
    """All of `declare_teacher()`, for a theory with Gaussian weights of these two variances."""
    across = across if task.teacher.size > 1 else math.nan
    densities = _normal_densities(task.bin_edges[-1], float(along), float(across)).copy()
    return task.ratios(moments) | {
        "variance_along": along,
        "variance_across": across,
        "variance_ratio": along / across,
        "weight_histogram": densities[0],
        "weight_histogram_across": densities[1],
        "bin_centre": task.bin_centre,
    }


@functools.lru_cache(maxsize=1)
def _normal_densities(limit: float, *variances: float) -> Array:
    below = special.ndtr(limit * _UNIT_EDGES / np.sqrt(variances)[:, None])
    return np.asarray(np.diff(below) / (2 * limit / BINS))


def hermite(s: Array) -> Array:
    """He_1, He_2 and He_3 along a new last axis."""
    return np.stack([s, s * s - 1, s * (s * s - 3)], axis=-1)


def hermite_coefficients(activation: Activation, std: Array) -> Array:
    """E[phi(std z) He_p(z)] for standard normal z, with p = 1, 2, 3 along a new last axis."""
    if activation.code == PIECEWISE_LINEAR:
        leak = activation.negative_slope
        factors = [(1 + leak) / 2, (1 - leak) / math.sqrt(2 * math.pi), 0]
        return np.asarray(std.reshape(-1, 1) @ np.array([factors])).reshape(*std.shape, 3)
    coefficients: Array = _coefficient_table(activation)(np.arcsinh(std))
    beyond = std > _LARGEST_TABULATED_STD
    if beyond.any():
        coefficients[beyond] = _gaussian_quadrature(activation, std[beyond])
    return coefficients


def _gaussian_quadrature(activation: Activation, std: Array) -> Array:
    # Equal steps: Gauss-Hermite nodes would have to grow as std^2 to resolve a saturating unit.
    z, step = np.linspace(-9, 9, 3601, retstep=True)
    weights = hermite(z) * (step / math.sqrt(2 * math.pi) * np.exp(-z * z / 2))[:, None]
    return np.array([activation(scale * z)[0] @ weights for scale in std])


@functools.cache
def _coefficient_table(activation: Activation) -> "scipy.interpolate.CubicSpline":
    knots = np.arcsinh(_LARGEST_TABULATED_STD) * np.linspace(0, 1, 600) ** 1.5
    return scipy.interpolate.CubicSpline(knots, _gaussian_quadrature(activation, np.sinh(knots)))


def _linear_moments(along: Array, above: Sequence[Array], d: int) -> Array:
    signal = along / math.sqrt(d)
    for layer in above[:-1]:
        signal = np.einsum("rnm,rm->rn", layer, signal) / math.sqrt(layer.shape[2])
    return np.outer((above[-1] * signal).sum(axis=1), [1.0, 0.0, 0.0])


def _shallow_moments(
    activation: Activation, along: Array, squares: Array, readout: Array, d: int
) -> Array:
    """A neuron at an angle to the teacher keeps cos^p of its own Hermite coefficient p."""
    lengths, moments = np.sqrt(squares), np.empty((len(along), len(RATIOS)))
    factors = hermite_coefficients(activation, lengths / math.sqrt(d))
    neuron_sums.add_moments(along, lengths, readout.astype(float, order="C"), factors, moments)
    return moments


def _deep_moments(task: Task, network: Sequence[Array]) -> Array:
    """An unbiased estimate: a shifted grid along the teacher, on random lines parallel to it.

    Each network draws its own lines, so their noise is part of the scatter between networks.
    """
    lines, nodes, step = 8, 16, 0.75
    rng = np.random.default_rng(zlib.crc32(network[-1].tobytes()))
    s = step * (np.arange(nodes) - nodes / 2 + rng.random((lines, 1)))
    offsets = rng.standard_normal((lines, task.teacher.size))
    offsets -= np.outer(offsets @ task.teacher, task.teacher)
    first = network[0].T / math.sqrt(task.teacher.size)
    along, across = s[..., None] * (task.teacher @ first), (offsets @ first)[:, None]
    preactivation = np.stack([along + across, along - across]).astype(network[0].dtype)
    hidden = task.activation(preactivation.reshape(2 * s.size, -1))[0]
    for layer in network[1:-1]:
        hidden = task.activation(hidden @ layer.T / math.sqrt(layer.shape[1]))[0]
    f = (hidden @ network[-1]).reshape(2, s.size).mean(axis=0)
    density = np.exp(-s * s / 2).ravel() * (step / math.sqrt(2 * math.pi) / lines)
    return np.asarray((f * density) @ hermite(s.ravel()))


def _histogram(task: Task, components: Array) -> Array:
    """Densities. Weights beyond the outer bins still count in the total."""
    counts, spacing = np.zeros((len(components), BINS)), task.bin_edges[1] - task.bin_edges[0]
    neuron_sums.count(components, task.bin_edges[0], spacing, counts)
    return np.asarray(counts / (components.shape[1] * spacing))


def _rotated_histogram(task: Task, variance: Array) -> Array:
    """The density of one coordinate of a random direction among the N neurons."""
    squares = np.maximum(task.N * variance[:, None] - task.bin_edges**2, 1e-200)
    below = special.stdtr(task.N - 1, task.bin_edges * np.sqrt((task.N - 1) / squares))
    return np.asarray(np.diff(below) / (task.bin_edges[1] - task.bin_edges[0]))
