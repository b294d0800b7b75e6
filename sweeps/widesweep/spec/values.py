"""The value of one parameter in a spec: a scalar, a list or a range."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from widesweep.limits import MAX_AXIS_LENGTH, MAX_LIST_LENGTH, check_count
from widesweep.spec.ties import is_expression
from widesweep_pipeline.errors import InputError, suggest
from widesweep_pipeline.parameters.data_table import READER_OPTIONS
from widesweep_pipeline.parameters.rules import Parameter, plain
from widesweep_storage.studies import NO_REQUEST

_FORM = "A range is { log = [first, last], num = n } or { linear = [first, last], num = n }."
_OTHER_RANGE = re.compile(r"[-+.\de]+ ?(:|\.\.) ?[-+.:\de]+|(np\.)?(a?range|\w+space) ?\(.*")
_SPACINGS: dict[str, Any] = {"log": np.geomspace, "linear": np.linspace}
_END, _NUM = Parameter("an end", "float", ""), Parameter("num", "int", "", at_least=1)


def is_many(value: Any) -> bool:
    is_array = hasattr(value, "__array__") and np.ndim(value) > 0
    return is_array or isinstance(value, list | tuple | range | set | frozenset | Mapping)


def count_values(value: Any) -> int:
    """How many it asks for, without making them."""
    if isinstance(value, Mapping):
        with suppress(InputError):  # `_spaced` says what is wrong
            return int(_NUM.clean(value.get("num")))
    if isinstance(value, list | tuple):
        return len(value) + sum(count_values(own) - 1 for own in value if isinstance(own, Mapping))
    return len(value) if is_many(value) else 1


def check_written(rule: Parameter, value: Any) -> None:
    """Before any values are made. 4:8 is refused, as it ends at 8 for some and at 7 for others."""
    if rule.kind not in ("dataset", "weights"):
        limit = MAX_LIST_LENGTH if rule.is_list else MAX_AXIS_LENGTH
        check_count(rule.name, count_values(value), "values", limit)
    is_text = rule.kind in ("float", "int") and isinstance(value, str)
    if is_text and _OTHER_RANGE.fullmatch(value[:100]):
        raise InputError(
            f"{rule.name} = {value!r:.80} is not a range here. {_FORM} So the numbers from 4 to 8 "
            f"are --set '{rule.name}={{linear=[4,8],num=5}}', or --set {rule.name}=4,5,6,7,8."
        )


def clean_values(rule: Parameter, value: Any) -> tuple[Any, ...]:
    """One value, or those of an axis."""
    if rule.is_list:
        return (clean_list(rule, value),)
    if not is_many(value):
        return (rule.clean(np.asarray(value) if hasattr(value, "__array__") else value),)
    if rule.name in NO_REQUEST and len(value) > 1:
        raise InputError(f"{rule.name} = {value}: it is no part of a point, so give one value.")
    axis = _clean_axis(rule, value)
    if rule is READER_OPTIONS.get(rule.name) and len(axis) > 1:
        raise InputError(f"{rule.name} = {list(axis)}: it says how to read a file, so give one.")
    return axis


def clean_list(rule: Parameter, value: Any) -> Any:
    """The one value of a parameter such as `times`."""
    if isinstance(value, set | frozenset) and not rule.increasing:
        raise InputError(f"{rule.name} = {value}: its order matters, so it must be a list.")
    return rule.clean(_items(rule, value) if is_many(value) else value)


def _clean_axis(rule: Parameter, value: Any) -> tuple[Any, ...]:
    """Distinct and sorted. Values that round to the same number are one."""
    items = _items(rule, value)
    if not items:
        raise InputError(f"{rule.name} = []: an axis needs at least one value.")
    is_spaced = isinstance(value, Mapping) or (isinstance(value, range) and rule.kind == "int")
    if is_spaced:  # its ends vouch for the rest, which matters for a long one
        rule.clean(items[0]), rule.clean(items[-1])
        return tuple(sorted(items))
    if text := next((own for own in items if type(own) is str and is_expression(rule, own)), None):
        check_written(rule, text)
        raise InputError(
            f"{rule.name} = {text!r:.80}: in a list it must be a number. To sweep a number in an "
            "expression, give it a name under [variables]."
        )
    cleaned = set(map(rule.clean, items))
    if len({isinstance(item, str) for item in cleaned}) > 1:
        raise InputError(
            f'{rule.name} = {items}: "auto" and numbers cannot lie on one axis. '
            "Run a spec for each."
        )
    return tuple(sorted(cleaned))


def _items(rule: Parameter, value: Any) -> list[Any]:
    check_written(rule, value)
    items: list[Any] = []
    listed = plain(np.asarray(value)) if hasattr(value, "__array__") else value
    for item in [value] if isinstance(value, Mapping) else listed:
        try:
            items += _spaced(rule, item) if isinstance(item, Mapping) else [item]
        except InputError as error:
            raise InputError(f"{rule.name} = {dict(item)!r:.200}: {error} {_FORM}") from None
    return items


def _spaced(rule: Parameter, table: Mapping[str, Any]) -> list[Any]:
    if rule.kind not in ("float", "int"):
        raise InputError("only numbers can have a range. Give a list.")
    for key in table.keys() - {*_SPACINGS, "num"}:
        raise InputError(f"{key!r} is unknown. {suggest(key, [*_SPACINGS, 'num'])}")
    match [(key, plain(own)) for key, own in table.items() if key != "num"]:
        case [(spacing, [first, last])]:
            for end in (first, last):
                (rule if rule.kind == "int" else _END).clean(end)
        case _:
            raise InputError("it needs either log or linear, with two ends.")
    first, last = float(first), float(last)  # not as cleaned: ids rest on the unrounded ends
    if spacing == "log" and min(first, last) <= 0:
        raise InputError("log takes the values at the ends, which must be above 0.")
    if not math.isfinite(last - first):
        raise InputError("its length must be finite.")
    values = _SPACINGS[spacing](first, last, _NUM.clean(table.get("num")))
    if spacing == "linear":  # so that a range through zero holds 0, not 1e-17
        values[1:-1][np.abs(values[1:-1]) < 1e-14 * max(abs(first), abs(last))] = 0.0
    if rule.kind == "int":
        return list(dict.fromkeys(map(int, np.floor(np.round(values, 9) + 0.5).tolist())))
    digits = "%.12g " * len(values) % tuple(values.tolist())  # as `rounded`, but all at once
    rounded = np.fromstring(digits, sep=" ") + 0.0
    return list(rounded[np.append(True, np.diff(rounded) != 0)].tolist())
