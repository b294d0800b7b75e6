"""Run one method at one point, and turn whatever happens into a result with a status."""

import errno
import math
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from widesweep_pipeline.arrays import Values, has_infinity
from widesweep_pipeline.control import current_control
from widesweep_pipeline.data.dataset import NO_SAMPLE, Dataset, load_dataset
from widesweep_pipeline.errors import Diverged, NoSolution
from widesweep_pipeline.machine.device import TORCH_CPU
from widesweep_pipeline.machine.heap import keep_freed_blocks
from widesweep_pipeline.method import Method
from widesweep_pipeline.observables.losses import TrainedLoss, sample_mean
from widesweep_pipeline.observables.predictor import outputs_under
from widesweep_pipeline.observables.timescales import timescales
from widesweep_pipeline.outputs import HIDDEN_KERNEL, SAMPLE_DIMS
from widesweep_pipeline.point import Point, model_of

_DTYPES = {"float": np.float64, "bool": np.bool_, "str": np.str_}
_OF_THE_MACHINE = (
    "ENOSPC",
    "EDQUOT",
    "EFBIG",
    "EROFS",
    "EIO",
    "ESTALE",
    "EMFILE",
    "ENFILE",
    "ENOMEM",
    "EAGAIN",
    "ENOLCK",
)


@dataclass(frozen=True)
class Result:
    status: str
    """done, diverged, no_solution, not_applicable or failed."""
    error: str = ""
    seconds: float = 0.0
    values: Values = field(default_factory=dict)
    """Arrays with the declared dims and dtype. Empty unless the status is done."""
    traceback: str = ""


def evaluate(method: Method, point: Point) -> Result:
    """Only a stop gets out of this, and trouble with the machine, such as a full disk."""
    keep_freed_blocks()
    start = time.perf_counter()
    status, reason, values = "done", "", {}
    try:
        if objection := method.why_not(point):
            return Result("not_applicable", objection)
        values = _outputs(method, point)
    except Diverged as error:
        status, reason = "diverged", str(error)
    except NoSolution as error:
        status, reason = "no_solution", str(error)
    except Exception as error:
        if trouble := _machine_trouble(error):
            raise trouble from None
        seconds, trace = time.perf_counter() - start, traceback.format_exc()
        return Result("failed", _described(error), seconds, traceback=trace)
    return Result(status, reason, time.perf_counter() - start, values)


def _outputs(method: Method, point: Point) -> Values:
    """Dividing f by gamma0 is the same as multiplying the labels by it, and scaling back."""
    gamma0 = point.gamma0 if method.scales_with_labels else 1.0
    if gamma0 != 1:
        point = point.replace(dataset=point.dataset._replace(label_scale=gamma0))
    data = load_dataset(point.dataset) if method.needs_sample else NO_SAMPLE
    with (TORCH_CPU if method.network else current_control().device).configured():
        values = _complete(method, point, data, dict(method.compute(point, data)))
    if method.network and not model_of(point).plain.has_features:
        values = {key: x for key, x in values.items() if not key.startswith(HIDDEN_KERNEL)}
    if gamma0 != 1:
        for name in values:
            if degree := method.outputs_by_name[name].degree:
                values[name] = np.asarray(values[name] / gamma0**degree)
            elif name == "log_evidence":  # a density of the labels
                labels = point.dataset.P * point.dataset.outputs
                values[name] = np.asarray(values[name] + labels * math.log(gamma0))
    return values


def _machine_trouble(error: BaseException | None) -> OSError | None:
    while error is not None:
        if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _OF_THE_MACHINE:
            return error
        error = error.__cause__
    return None


def _described(error: Exception) -> str:
    """With the place where it arose, outside any library that only noticed it."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if file.startswith("<"):  # a function that was sent to a worker
            file = frame.f_globals.get("__file__", file)
        if "widesweep" in file or "site-packages" not in file:
            place = f"{Path(file).name}, line {line}, in {frame.f_code.co_name}"
    return f"{type(error).__name__}: {error} ({place})"


def _complete(method: Method, point: Point, data: Dataset, values: Values) -> Values:
    declared = method.outputs_by_name
    # A theory's mean predictor at finer times than the outputs, unless a user's output is so named
    record = None if "record" in declared else values.pop("record", None)
    if undeclared := values.keys() - declared.keys():
        raise ValueError(f"{method.name} gave undeclared outputs: {', '.join(sorted(undeclared))}")
    for name in ("f_train", "f_test"):
        if name in values and not np.isfinite(values[name]).all():
            raise FloatingPointError(f"{name} is not finite")

    loss = TrainedLoss.of(point, data)
    if "f_train" in values and "f_test" in values and "train_loss" not in values:
        values = outputs_under(loss, values) | values
    is_due = loss.is_squared and "network_loss" not in values
    if is_due and "test_variance" in values and "test_loss" in values:
        values["network_loss"] = np.add(values["test_loss"], values["test_variance"])
    is_due = loss.is_squared and "network_train_loss" not in values
    if is_due and "var_train" in values and "train_loss" in values:
        variance = sample_mean(np.asarray(values["var_train"]), data)
        values["network_train_loss"] = values["train_loss"] + variance
    if "natural_time" in declared and "natural_time" not in values:
        values["natural_time"] = np.array(point.times)
    if "natural_lag" in declared and "natural_lag" not in values:
        values["natural_lag"] = np.array(point.lags)
    if "t_half" in declared and "t_half" not in values:
        curves = values if record is None else outputs_under(loss, record) | record
        values = timescales(curves, point, data) | values

    arrays, several, per_sample = Values(), bool(point.dataset.n_outputs), point.per_sample
    for name, output in declared.items():
        if name in values and (per_sample or SAMPLE_DIMS.isdisjoint(output.dims)):
            arrays[name] = np.asarray(values[name], _DTYPES[output.dtype])
            dims = output.dims_with(True) if several else output.dims
            if (array := arrays[name]).ndim != len(dims):
                raise ValueError(f"{name} has shape {array.shape}, but dims {dims}")
            if output.dtype == "float" and has_infinity(array):
                raise FloatingPointError(f"{name} is too large for a floating-point number")
    return arrays
