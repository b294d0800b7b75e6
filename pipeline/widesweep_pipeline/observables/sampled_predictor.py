"""The outputs of a predictor that is known from independent groups of networks or of draws."""

import math

import numpy as np
from scipy import special

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.observables.error_bars import (
    jackknife_variance,
    skew_factor,
    squared_covariance,
    student_factor,
    variance_of_square,
)
from widesweep_pipeline.observables.losses import TrainedLoss, sample_mean, split
from widesweep_pipeline.observables.predictor import margins, outputs_under

_ENOUGH_GROUPS = 32  # their 500 products give a squared covariance well enough for an error bar
_NETWORK_LOSS = {"train": "network_train_loss", "test": "network_loss"}


def sampled_predictor(
    loss: TrainedLoss, means: Array, within: Array, halves: Array | None = None
) -> Values:
    """Every output that follows from the mean and the variance of f, with its error.

    `means` has shape (groups, [times,] P + P_test[, outputs]), and `within` is the variance about
    it. Where the groups are pairs, `halves` is half their difference. A variance needs two groups,
    and its error three; with fewer they are NaN.
    """
    groups, data = len(means), loss.data
    mean, mean_within = means.mean(axis=0), within.mean(axis=0)
    offsets = means - mean
    squares, rest = np.square(offsets).sum(axis=0), groups - 1
    values = _estimates(loss, mean, squares, mean_within, groups)
    if groups < 2:
        return values | {f"{name}_sem": np.full_like(x, np.nan) for name, x in values.items()}

    left_out = _estimates(
        loss,
        mean - offsets / rest,
        np.maximum(squares - np.square(offsets) * groups / rest, 0),
        mean_within - (within - mean_within) / rest,
        rest,
    )
    variances = {name: jackknife_variance(x) for name, x in left_out.items()}
    if not loss.is_squared:  # noise in the mean raises a convex loss
        for name in ("train_loss", "test_loss", "learned_fraction"):
            variances[name] = variances[name] + _bias(values[name], left_out[name]) ** 2
    if math.isfinite(data.threshold) and len(data.y_test):
        variances["test_error"] = _variance_of_rate(values, margins(left_out["f_test"], data), data)
    if groups > 2:
        variances |= _of_squares(loss, values, variances, offsets, halves)
    factor = student_factor(groups)
    return values | {f"{name}_sem": factor * np.sqrt(x) for name, x in variances.items()}


def negative_log_likelihood(probabilities: Array) -> Values:
    """`test_nll`, from each group's mean probability of the right class on each test input."""
    groups, total = len(probabilities), probabilities.sum(axis=0)

    def of(means: Array) -> Array:
        return np.asarray(-np.log(np.maximum(means, 1e-300)).sum(-1) / (means.shape[-1] or np.nan))

    value = of(total / groups)
    left_out = of(np.tensordot(1 - np.eye(groups), probabilities, 1) / (groups - 1 or np.nan))
    variance = jackknife_variance(left_out) + _bias(value, left_out) ** 2
    return {"test_nll": value, "test_nll_sem": student_factor(groups) * np.sqrt(variance)}


def _bias(value: Array, left_out: Array) -> Array:
    """The jackknife's estimate."""
    return np.asarray((len(left_out) - 1) * (left_out.mean(axis=0) - value))


def _estimates(
    loss: TrainedLoss, mean: Array, squares: Array, within: Array, groups: int
) -> Values:
    between, data = squares / (groups - 1 or np.nan), loss.data
    values = dict(zip(("f_train", "f_test"), split(mean, data), strict=True))
    variance = np.maximum(between + within, 0)  # a control variate moves scatter between the two
    values |= zip(("var_train", "var_test"), split(variance, data), strict=True)
    values |= outputs_under(loss, values)
    for part, noise in zip(_NETWORK_LOSS, split(between / groups, data), strict=True):
        squared = [f"{part}_mse", *(f"{part}_loss", _NETWORK_LOSS[part]) * loss.is_squared]
        for name in squared if groups > 1 else ():  # or the noise of the mean would count as loss
            values[name] = values[name] - sample_mean(noise, data)
    return values


def _of_squares(
    loss: TrainedLoss, values: Values, variances: Values, offsets: Array, halves: Array | None
) -> Values:
    """The squared errors of what is quadratic in the noise of f.

    From few groups the jackknife finds them too low just when the values are. So they are at least
    those of normal samples, and are widened for their skewness.
    """
    data, groups, found = loss.data, len(offsets), Values()
    some = offsets[:_ENOUGH_GROUPS]
    sources = [(offsets, groups - 1, some - some.mean(axis=0), len(some) - 1)]
    if halves is not None:
        sources.append((halves, groups, halves[:_ENOUGH_GROUPS], len(some)))

    def widened(name: str, variance: Array) -> Array:
        return np.asarray(variance * skew_factor(np.sqrt(variance), values[name]) ** 2)

    for index, (part, of_network) in enumerate(_NETWORK_LOSS.items()):
        of_each, of_mean = [], []
        for whole, degrees, few, their_degrees in sources:
            variance = np.square(split(whole, data)[index]).sum(axis=0) / degrees
            of_each.append(2 * np.square(variance) / degrees)
            few = split(few, data)[index]
            size = math.prod(few.shape[-data.y.ndim :])
            flat = few.reshape(*few.shape[: -data.y.ndim], size) / math.sqrt(size or 1)
            of_mean.append(2 * squared_covariance(flat, their_degrees) / degrees)
        name = f"var_{part}"
        found[name] = widened(name, np.maximum(variances[name], sum(of_each)))
        name, noise = f"{part}_mse", sample_mean(variances[f"f_{part}"], data)
        found[name] = variance_of_square(variances[name], of_mean[0] / groups, noise)
        if loss.is_squared:
            found[f"{part}_loss"] = found[name]
            found[of_network] = widened(of_network, np.maximum(variances[of_network], sum(of_mean)))
    variance = np.maximum(variances["test_variance"], sum(of_mean))
    return found | {"test_variance": widened("test_variance", variance)}


def _variance_of_rate(values: Values, left_out: Array, data: Dataset) -> Array:
    """The scatter of `test_error`, and its bias: noise in the mean predictor flips classes.

    `left_out` holds the margins with each group left out.
    """
    margin, noise = margins(values["f_test"], data), np.sqrt(jackknife_variance(left_out)) + 1e-150
    # The jackknife fails on a step function, so the step is blurred by the error of the mean.
    scatter = jackknife_variance(special.ndtr(-left_out / noise).mean(axis=-1))
    flipped = np.where(noise > 1e-150, special.ndtr(-abs(margin) / noise), 0).mean(axis=-1)
    share = np.minimum(np.vecdot(noise, noise) / (np.vecdot(margin, margin) + 1e-280), 1)
    # Flips in the two directions cancel, but for the change of the margins' density across the
    # noise. Once the margins are within two errors of zero, the true rate could be zero too.
    unknown = values["test_error"] / 2 * np.minimum(4 * share, 1) ** 2
    return np.asarray(scatter + np.maximum(flipped * np.sqrt(share), unknown) ** 2)
