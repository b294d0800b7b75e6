"""The bias of the time step, measured on twins and added to the error bars.

A twin has the start and the Brownian path of one network, its partner, but takes two steps for each
of the partner's. The schemes are of first order, so the bias is twice their mean difference. That
difference is noisy, because the fastest modes feel the path within a step, and chaos spreads it.
"""

import math

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.observables.losses import TrainedLoss, split
from widesweep_pipeline.observables.predictor import outputs_under
from widesweep_pipeline.observables.table import USER
from widesweep_pipeline.observables.teacher import VARIANCES
from widesweep_pipeline.observables.two_time import PRODUCTS

TWIN_SHARE = 1 / 8
"""Of the networks. It adds a quarter to the steps; a bias then shows once it nears the scatter."""
_INDEPENDENT = 2.0  # the variance of a difference of unrelated networks, over that of one
_MOMENTS = ("f_train", "f_test", "var_train", "var_test")


def twin_count(networks: int) -> int:
    """An even number, so that it holds whole pairs. One network has no error bars to widen."""
    return 2 * math.ceil(networks * TWIN_SHARE / 2) if networks > 1 else 0


def bias_of(partners: Array, twins: Array, axis: int = 0) -> Array:
    """`axis` is that of the networks."""
    return np.asarray(2 * (partners - twins).mean(axis=axis))


def decorrelation(f: Array, partners: Array, twins: Array, P: int) -> Array:
    """The variance of twin minus partner over that of a network: on training and test inputs."""
    noise, scatter = _variance(twins - partners), _variance(f)
    parts = slice(P), slice(P, None) if f.shape[1] > P else slice(P)
    ratios = [noise[part].sum() / (scatter[part].sum() or math.inf) for part in parts]
    return np.minimum(ratios, _INDEPENDENT)


def _variance(f: Array) -> Array:
    """Over the networks. On arrays this small, most of the time of `np.var` is overhead."""
    offsets = f - f.sum(axis=0) / len(f)
    return np.asarray(np.square(offsets).sum(axis=0) / (len(f) - 1))


def significant_part(bias: Array, error: Array, noise: Array) -> Array:
    """What is left of a measured bias beside its own noise, at each time (the first axis).

    `noise` is the variance of that measurement over the squared `error`. The threshold grows with
    it, so that chance adds under a quarter to an output's squared error, on average.
    """
    size, scatter = (np.nansum(x.reshape(len(x), -1) ** 2, axis=1) for x in (bias, error))
    chance = 2 * np.log1p(2 * noise) * noise * scatter
    share = np.maximum(1 - np.divide(chance, size, out=np.ones_like(size), where=size > 0), 0)
    return np.asarray((bias.T * np.sqrt(share)).T)


def with_step_bias(
    loss: TrainedLoss,
    values: Values,
    f: Array,
    partners: Values,
    twins: Values,
    of_kernel: Values,
    unit: int,
) -> Values:
    """The errors of `values`, widened. `f` has all networks; measurements have time first."""
    P, count = len(loss.data.y), twins["f"].shape[1]
    apart = [
        decorrelation(*at_time, P) for at_time in zip(f, partners["f"], twins["f"], strict=True)
    ]
    # Twins do not grow closer, and one look at two of them can be lucky.
    train, test = 4 * f.shape[1] / count * np.maximum.accumulate(apart).T
    # Each output's bias and its noise. A square doubles a relative change, and most are squares.
    found = {name: (bias, 2 * test) for name, bias in of_kernel.items()}
    for key in twins.keys() - {"f", "probability"}:
        found[key.removeprefix(USER)] = bias_of(partners[key], twins[key], 1), 2 * test
    offsets = [x["f"] - x["f"].mean(axis=1, keepdims=True) for x in (partners, twins)]
    scale = 2 / (count - (unit == 1))  # the mean of a pair takes almost none of the variance
    means = split(bias_of(partners["f"], twins["f"], 1), loss.data)
    variances = split(scale * (offsets[0] ** 2 - offsets[1] ** 2).sum(axis=1), loss.data)
    found |= {"f_train": (means[0], train), "var_train": (variances[0], 2 * train)}
    found |= {"f_test": (means[1], test), "var_test": (variances[1], 2 * test)}
    for name, first, noise in (("cov_test", P, test), ("cov_full", 0, train)):
        if name in values:
            own, other = (np.einsum(PRODUCTS[name], *[x[:, :, first:]] * 2) for x in offsets)
            found[name] = scale * (own - other), np.full_like(noise, 2 * noise[-1])

    biases = {x: significant_part(b, values[f"{x}_sem"], noise) for x, (b, noise) in found.items()}
    biased = outputs_under(loss, values)
    right = outputs_under(loss, {name: values[name] - biases[name] for name in _MOMENTS})
    biases |= {name: biased[name] - right[name] for name in biased}
    if "test_nll" in values:
        biases["test_nll"] = biases["test_loss"] / loss.unit**2
    if "variance_ratio" in values:
        along, across = (values[name] - biases[name] for name in VARIANCES)
        with np.errstate(invalid="ignore", divide="ignore"):  # weights may start at exactly zero
            biases["variance_ratio"] = values["variance_ratio"] - along / across
    return {f"{name}_sem": np.hypot(values[f"{name}_sem"], bias) for name, bias in biases.items()}
