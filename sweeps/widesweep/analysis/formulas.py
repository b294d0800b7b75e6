"""Formulas of outputs, such as N * test_variance, with their errors."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from widesweep.spec.arithmetic import calculate, names_in
from widesweep_pipeline.errors import InputError

_NEVER_NEGATIVE = ("_change", "_loss", "_mse", "_nll", "_variance")


def split_path(text: str, methods: Collection[str]) -> tuple[str, str]:
    """The method, or "", and the output or formula. A slash after a method does not divide."""
    found = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, filter(None, methods))) or '$^'})/")
    named = list(dict.fromkeys(found.findall(text)))
    if len(named) > 1:
        raise InputError(f"{text!r} mixes {' and '.join(named)}. Compare them with `reference`.")
    return next(iter(named), ""), found.sub("", text).strip()


def parts_of(name: str) -> tuple[str, ...]:
    """The names in a formula. Any other text is one name."""
    with suppress(InputError):
        return names_in(name) or (name,)
    return (name,)


def is_never_negative(name: str) -> bool:
    """Whether it is a loss, a variance or a change, or a positive multiple of one."""
    outputs = [part for part in parts_of(name) if part.endswith(_NEVER_NEGATIVE)]
    if len(outputs) != 1 or outputs == [name]:
        return outputs == [name]
    ones = calculate(name, dict.fromkeys(parts_of(name), 7.0) | {outputs[0]: np.arange(3)})
    return bool(ones[1] > 0 and np.allclose(ones, ones[1] * np.arange(3), atol=0))


def with_formula(data: xr.Dataset, text: str, outputs: Collection[str]) -> xr.Dataset:
    """Add the formula and its error: half of how far it moves when an output moves by two errors.

    Outputs of one run are correlated in an unknown way, so their shares add up. Where the formula
    turns or ceases to exist within that range, the point does not count as converged.
    """
    numbers = {str(key): own for key, own in data.variables.items() if own.dtype.kind in "biuf"}

    def at(moved: Mapping[str, Any]) -> Any:
        found = calculate(text, numbers | dict(moved)).to_base_variable()
        return found.where(np.isfinite(found))

    value, converged = at({}), numbers.get("converged", xr.Variable((), True)) != 0
    value.attrs = {}  # or it would be labelled as one of its operands
    added: dict[str, Any] = {text: value}
    for name in (own for own in outputs if f"{own}_sem" in numbers):
        error = numbers[f"{name}_sem"]
        up, down = (at({name: numbers[name] + k * error.fillna(0)}) - value for k in (2, -2))
        share = np.maximum(abs(up), abs(down)) / 2 + 0 * error
        added |= {f"{text}_sem": added.get(f"{text}_sem", 0) + share}
        converged = converged & ((up * down <= 0) | value.isnull())
    return data.assign(added).assign(converged=converged)
