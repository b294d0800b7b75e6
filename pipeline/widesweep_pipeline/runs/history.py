"""What a training run has measured so far."""

import numpy as np
from numpy.typing import DTypeLike

from widesweep_pipeline.arrays import Array, Values
from widesweep_pipeline.control import State
from widesweep_pipeline.observables.losses import TrainedLoss
from widesweep_pipeline.observables.record import SPACING, FineRecord, group_sums, recorded
from widesweep_pipeline.observables.step_bias import bias_of, decorrelation, significant_part


class Rows(list[Values]):
    """One dict of arrays for each time. An entry that some of them lack is NaN there."""

    @classmethod
    def of(cls, stacked: State) -> "Rows":
        return cls(
            dict(zip(stacked, row, strict=True)) for row in zip(*stacked.values(), strict=True)
        )

    def stacked(self) -> dict[str, Array]:
        last = self[-1] if self else {}
        return {
            name: np.array([row[name] if name in row else np.nan * value for row in self])
            for name, value in last.items()
        }


def record_row(
    time: float, f: Array, twins: Array | None, loss: TrainedLoss, unit: int, precision: DTypeLike
) -> Values:
    """What the timescales need of the predictions at one time. It is most of a small state."""
    values = recorded(f, loss)
    row = {"time": time, "sums": group_sums(values, unit).astype(precision)}
    if twins is None:
        return row | {"bias": np.zeros(values.shape[1]), "decorrelation": np.zeros(2)}
    bias = bias_of(values[: len(twins)], recorded(twins, loss))
    apart = decorrelation(f, f[: len(twins)], twins, len(loss.data.y))
    return row | {"bias": bias, "decorrelation": apart}


def fine_record(rows: Rows, last: Values, networks: int, twins: int, unit: int) -> FineRecord:
    """`last` is the row of the last output time."""
    # A cubic through two times that nearly coincide would magnify their noise.
    earlier = [row for row in rows if row["time"] < last["time"] / SPACING**0.5]
    kept = slice(None) if last["time"] > 0 else slice(0)
    record = {name: x[kept].astype(float) for name, x in Rows([*earlier, last]).stacked().items()}
    counts, bias = group_sums(np.ones(networks), unit), record["bias"]
    if twins and len(bias):
        error = (record["sums"] / counts[:, None]).std(axis=1) / max(len(counts) - 1, 1) ** 0.5
        noise = np.maximum.accumulate(record["decorrelation"]) * 4 * networks / twins
        for part, own in zip((slice(1), slice(1, None)), noise.T, strict=True):
            bias[:, part] = significant_part(bias[:, part], error[:, part], own)
    return FineRecord(record["time"], record["sums"], counts, bias)
