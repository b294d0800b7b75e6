"""The table of samplers, and the rule by which `auto` chooses one and its precision."""

import math
from typing import NamedTuple

import numpy as np

from widesweep_pipeline.control import current_control
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.ensembles.setup import (
    choose_dtype,
    is_factored,
    make_ensemble,
    step_seconds,
)
from widesweep_pipeline.ensembles.span import Span
from widesweep_pipeline.point import Point, model_of
from widesweep_pipeline.steppers.chains import NetworkChains, Sizes
from widesweep_pipeline.steppers.collapsed import CollapsedChains
from widesweep_pipeline.steppers.hmc import HmcChains
from widesweep_pipeline.steppers.neuronwise import NeuronwiseChains
from widesweep_pipeline.steppers.readout import ReadoutProblem

SAMPLERS: dict[str, type[NetworkChains]] = {
    "hmc": HmcChains,
    "collapsed": CollapsedChains,
    "neuronwise": NeuronwiseChains,
}
"""The choices of `sampler`, apart from "auto"."""

_FLOAT32_FLOPS = 5e10
_FLOAT32_CONDITION = 3e4  # of the kernel with its ridge: the variances then keep three digits
_FLOAT32_ENERGY = 0.1 / float(np.finfo(np.float32).eps)  # over T: its rounding is then 0.1
_COSTLY_AVERAGING, _MOST_AVERAGING = 0.5, 3.0  # its time over that of a trajectory


class Choice(NamedTuple):
    sampler: str
    dtype: str
    readout_dtype: str | None = None
    """In which predictions are averaged over the readout. If None, they are those of each draw."""
    moves_per_draw: int = 1
    """More where that average is costly."""


def has_control(point: Point) -> bool:
    """Whether predictions that are averaged over the readout also get a control variate."""
    return model_of(point).positions == 1 and not is_factored(point)


def candidates(point: Point) -> list[str]:
    """A typed step is one of all the weights. A readout's own start needs the readout to move.

    Only `hmc` makes use of a GPU.
    """
    if point.sampler in SAMPLERS:
        return [point.sampler]
    *hidden, readout = (a / b for a, b in zip(point.layer_sigma0, point.layer_sigma, strict=True))
    model = model_of(point)
    has_own_start = readout > max(1, *hidden) or model.plain.readout in model.given
    if point.dt != "auto" or has_own_start or current_control().device.uses_torch:
        return ["hmc"]
    return [name for name, sampler in SAMPLERS.items() if not sampler.objection(point)]


def sizes_of(point: Point, stiffness: float, misfit: float, condition: float) -> Sizes:
    model, samples = model_of(point), float(point.dataset.P)
    features = float(min([model.blocks[-1].columns, *model.widths[:-1]]))
    if model.activation.name == "linear" and model.positions == 1:
        samples = min(samples, model.d)
    gradient = step_seconds(point)
    product = min(samples**2 * features / _FLOAT32_FLOPS, gradient * max(samples / model.d, 1))
    solving = 1e-5 + 1e-8 * samples**2 + 3e-11 * samples**3
    times = gradient, product, solving
    return Sizes(
        point.replicas,
        samples,
        features,
        *times,
        stiffness,
        misfit,
        condition,
        model.activation.has_kink,
    )


def averaging_seconds(point: Point, sizes: Sizes) -> float:
    """Of one draw's predictions over the readout, with their control variate."""
    inputs = 1 + point.dataset.P_test / sizes.samples
    control = (sizes.product + sizes.gradient) * (2 + model_of(point).outputs) * has_control(point)
    return float(sizes.solving + (2 * sizes.product + control) * inputs)


def choose(point: Point, data: Dataset, span: Span) -> Choice:
    energy = model_of(point).chi / point.T * np.linalg.norm(data.y) * np.abs(data.y).max()
    is_fine = point.dtype == "auto" and energy > _FLOAT32_ENERGY
    plain = Choice("hmc", "float64" if is_fine else choose_dtype(point, data, span))
    if (names := candidates(point)) == ["hmc"]:
        return plain
    sizes = _measured_sizes(point, data, span)
    name = min(names, key=lambda name: SAMPLERS[name].seconds_per_draw(sizes))
    energy = sizes.condition * math.sqrt(point.dataset.P) + sizes.misfit * point.N
    is_coarse = sizes.condition < _FLOAT32_CONDITION and energy < _FLOAT32_ENERGY
    dtype = "float32" if is_coarse and point.activation.name != "linear" else "float64"
    dtype = dtype if point.dtype == "auto" else point.dtype
    if SAMPLERS[name].integrates_readout:
        return Choice(name, dtype, dtype)
    share = averaging_seconds(point, sizes) / SAMPLERS[name].seconds_per_draw(sizes)
    is_costly = share > _COSTLY_AVERAGING
    if share > _MOST_AVERAGING or (is_costly and not has_control(point)):
        return plain
    return Choice(name, plain.dtype, dtype, 1 + is_costly)


def _measured_sizes(point: Point, data: Dataset, span: Span) -> Sizes:
    """From the spectrum of A in one network of the prior."""
    ensemble = make_ensemble(point, data, span, "float64", range(1), from_prior=True)
    top = ReadoutProblem(ensemble.model, data)
    with np.errstate(all="ignore"):
        H = top.in_basis(top.network.forward(ensemble.weights(range(1)), ensemble.X).inputs[-1])[0]
        size = np.vecdot(H, H).max() * point.chi
    if not 1e-6 < size < 1e6 or point.T > 1e12:  # float32 would leave its range
        return sizes_of(point, 1 + min(size, 1e100) * len(H) / point.T, math.inf, math.inf)
    vectors, values, _ = np.linalg.svd(H, full_matrices=False)
    levels, along = values**2 + top.ridge, vectors.T @ top.y
    misfit = (along.T**2 / levels).sum() + np.square(top.y - vectors @ along).sum() / top.ridge
    lowest = levels[-1] if len(levels) == len(H) else top.ridge
    return sizes_of(point, levels[0] / top.ridge, misfit / point.N, levels[0] / lowest)
