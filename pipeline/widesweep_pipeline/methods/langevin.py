"""Ensembles of finite networks under Langevin training, [AS] Eq. 4, against time."""

from collections.abc import Sequence
from functools import partial

from widesweep_pipeline.arrays import Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.estimators.teacher import TEACHER_READS, declare_teacher
from widesweep_pipeline.estimators.weights import Observable, kernel_groups
from widesweep_pipeline.integrators.schemes import Scheme
from widesweep_pipeline.method import FLOPS, Method, covariance_memory, kernel_memory
from widesweep_pipeline.outputs import (
    HIDDEN_KERNEL,
    MEAN_PREDICTOR,
    PREDICTOR_VARIANCE,
    declare,
    declare_timescales,
)
from widesweep_pipeline.parameters.point import Point
from widesweep_pipeline.parameters.rules import Parameter
from widesweep_pipeline.simulation.explicit import ExplicitStepper, explicit_step_count
from widesweep_pipeline.simulation.setup import (
    ENSEMBLE_READS,
    ensemble_memory,
    make_ensemble,
    rough_curvature,
    step_seconds,
)
from widesweep_pipeline.simulation.trajectory import run_trajectory

_STEP_SCALE = Parameter(
    "step_scale",
    "float",
    "factor on every automatic step of langevin; halve it to check convergence",
    default=1.0,
    above=0,
    at_most=1,
    seeds_noise=False,
)
_DEFAULT_SCHEME: Scheme = "leimkuhler_matthews"


def compute(point: Point, data: Dataset, observables: Sequence[Observable] = ()) -> Values:
    scheme = _DEFAULT_SCHEME if point.integrator == "auto" else point.integrator
    ensemble = make_ensemble(point, data, scheme, neurons=bool(observables))
    dt = None if point.dt == "auto" else point.dt
    stepper = ExplicitStepper(ensemble, point.times, dt, point.step_scale)
    return run_trajectory(point, data, ensemble, stepper, observables) | {
        "integrator_used": scheme,
        "dtype_used": ensemble.weights(range(1))[0].dtype.name,
        "step_count": ensemble.step,
    }


def _memory(point: Point, neurons: bool) -> float:
    data, times = point.dataset, len(point.times)
    per_time = (data.P + data.P_test) * (30 + 3 * point.replicas * point.two_time)
    return float(
        ensemble_memory(point, _DEFAULT_SCHEME, neurons=neurons)
        + kernel_memory(point, 2 * kernel_groups(point.replicas, data.P) + 4)
        + covariance_memory(point, times)
        + 8.0 * (times * per_time + 20 * point.replicas * (data.P + data.P_test))
    )


def _seconds(point: Point, neurons: bool) -> float:
    end, step = point.times[-1], step_seconds(point, _DEFAULT_SCHEME, neurons=neurons)
    if point.dt == "auto":
        steps = explicit_step_count(point.times, rough_curvature(point)) / point.step_scale
    else:
        steps = end / point.dt
    measuring = 3e-3 + 30 * step + 100 * point.dataset.P**2 * 30 / FLOPS
    return float(steps * step + len(point.times) * measuring)


def build(name: str, observables: Sequence[Observable] = ()) -> Method:
    """The method, with a user's own observables as further outputs."""
    averages = (*MEAN_PREDICTOR, *PREDICTOR_VARIANCE, "readout_norm", "weight_variance")
    own = [observable.output for observable in observables]
    return Method(
        name=name,
        summary="Ensemble of finite networks under Langevin training, against time",
        compute=partial(compute, observables=tuple(observables)),
        reads=(
            *ENSEMBLE_READS,
            *TEACHER_READS,
            *("times", "integrator", "dt", "two_time", "full_covariance"),
        ),
        outputs=(
            *declare(*averages, *HIDDEN_KERNEL, *own, over_time=True, sampled=True),
            *declare_teacher(over_time=True, sampled=True),
            *declare("cov_test", "cov_full", sampled=True),
            *declare_timescales(sampled=True),
            *declare("integrator_used", "dtype_used", "step_count"),
        ),
        options=(_STEP_SCALE,),
        memory=partial(_memory, neurons=bool(own)),
        seconds=partial(_seconds, neurons=bool(own)),
    )


METHOD = build("langevin")
