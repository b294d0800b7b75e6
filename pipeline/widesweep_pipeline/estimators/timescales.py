"""The timescales of every time-resolved method.

A timescale is resolved if two positive output times, at most a decade apart, enclose it, and the
feature that defines it stands out of the noise. Otherwise it is NaN and its flag is false.
"""

import math

import numpy as np

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.data.dataset import Dataset

_WIDEST_BRACKET = 10 * (1 + 1e-9)
_SIGNIFICANT = 2.0  # standard errors
_SMALLEST_DIP = 1e-4  # relative; a shallower minimum is within the accuracy of the solvers
_SETTLED = 0.01  # of the labels' rms
_UNRESOLVED = (math.nan, math.nan)


def timescales(values: Values, data: Dataset) -> Values:
    """`t_half`, `t_best` and `t_settle`, each with `_sem` and `_resolved`."""
    times = np.asarray(values["natural_time"], float)

    def curve(name: str) -> tuple[Array, Array]:
        mean = np.asarray(values[name])
        return mean, np.nan_to_num(values.get(f"{name}_sem", np.zeros_like(mean)))

    found = {
        "t_half": _half_time(times, *curve("learned_fraction")),
        "t_best": _best_time(times, *curve("test_loss")),
        "t_settle": _settling_time(times, *curve("f_test"), math.sqrt(np.mean(data.y**2))),
    }
    result: Values = {}
    for name, (time, error) in found.items():
        result |= {name: time, f"{name}_sem": error, f"{name}_resolved": math.isfinite(time)}
    return result


def _encloses(times: Array, index: int) -> bool:
    """Whether the interval that ends at `index` is inside the grid and narrow enough."""
    return 0 < index < len(times) and bool(times[index] <= _WIDEST_BRACKET * times[index - 1])


def _crossing(times: Array, excess: Array, error: Array, index: int) -> tuple[float, float]:
    """Where `excess` passes zero just before `index`, interpolated in log time."""
    if not _encloses(times, index):
        return _UNRESOLVED
    rise, log_step = excess[index] - excess[index - 1], math.log(times[index] / times[index - 1])
    time = times[index] * math.exp(-log_step * excess[index] / rise)
    return time, time * log_step * error[index - 1 : index + 1].mean() / abs(rise)


def _half_time(times: Array, fraction: Array, error: Array) -> tuple[float, float]:
    if not fraction[-1] > _SIGNIFICANT * error[-1]:
        return _UNRESOLVED
    excess = fraction - fraction[-1] / 2
    return _crossing(times, excess, np.hypot(error, error[-1] / 2), int(np.argmax(excess >= 0)))


def _best_time(times: Array, loss: Array, error: Array) -> tuple[float, float]:
    best = int(np.argmin(loss))
    if not (np.isfinite(loss).all() and _encloses(times, best) and _encloses(times, best + 1)):
        return _UNRESOLVED
    rise, noise = loss - loss[best], np.hypot(error, error[best])
    stands_out = rise > np.maximum(_SIGNIFICANT * noise, _SMALLEST_DIP * abs(loss[best]))
    if not (stands_out[0] and stands_out[-1]):
        return _UNRESOLVED
    around = slice(best - 1, best + 2)
    curvature, slope, _ = np.polyfit(np.log(times[around] / times[best]), rise[around], 2)
    as_low = times[rise <= noise]
    spread = max(np.ptp(as_low), np.ptp(times[around]) / 2) / 2
    return times[best] * math.exp(-slope / (2 * curvature)), spread


def _settling_time(
    times: Array, f_test: Array, error: Array, label_rms: float
) -> tuple[float, float]:
    if f_test.shape[1] == 0:
        return _UNRESOLVED
    distance = np.sqrt(np.mean((f_test - f_test[-1]) ** 2, axis=1))
    noise = np.sqrt(np.mean(error**2 + error[-1] ** 2, axis=1))
    excess = distance - np.maximum(_SETTLED * label_rms, _SIGNIFICANT * noise)
    moving = np.flatnonzero(excess > 0)
    # The last time always agrees with itself, so it shows nothing.
    if moving.size == 0 or moving[-1] >= len(times) - 2:
        return _UNRESOLVED
    return _crossing(times, excess, noise, int(moving[-1]) + 1)
