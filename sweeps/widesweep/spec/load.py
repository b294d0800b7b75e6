"""A checked spec: methods, fixed parameters and axes."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from widesweep.limits import MAX_NESTING, MAX_VALUES, MAX_VARIABLES, check_count
from widesweep.output_files import protect_input
from widesweep.spec.datasets import open_datasets, open_starts
from widesweep.spec.methods import clean_methods
from widesweep.spec.text import TOO_DEEP, find_spec, line_of, parse_toml, plain_name, read_text
from widesweep.spec.ties import Blame, Tie, check_variable, is_expression, tie_up, variable
from widesweep.spec.values import check_written, clean_values, count_values
from widesweep_pipeline.data.readers.files import datasets_in
from widesweep_pipeline.data.source import Source
from widesweep_pipeline.errors import InputError, suggest
from widesweep_pipeline.method import Method
from widesweep_pipeline.parameters.data_table import READER_OPTIONS
from widesweep_pipeline.parameters.rules import Parameter
from widesweep_pipeline.parameters.table import EXCLUSIVE, check_names
from widesweep_pipeline.registry import known_parameters
from widesweep_storage.grids import SOURCES

SpecLike = str | os.PathLike[str] | Mapping[str, Any]


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = ""
    description: str = ""
    methods: list[Any]
    models: dict[str, dict[str, Any]] = {}
    variables: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    for_method: dict[str, dict[str, Any]] = Field({}, alias="for")
    plot: list[dict[str, Any]] = []


_KEYS = [own.alias or name for name, own in _Document.model_fields.items()]


@dataclass(frozen=True)
class Spec:
    name: str
    methods: tuple[Method, ...]
    fixed: dict[str, Any]
    axes: dict[str, tuple[Any, ...]]
    """Two values or more each. A data set is a built-in name or a `Source`."""
    labels: dict[Source, str]
    """What each of the user's data sets is called in a store."""
    plots: list[dict[str, Any]]
    document: dict[str, Any] | None
    """As written, with the overrides, in JSON types."""
    is_overridden: bool = False
    ties: dict[str, Tie] = field(default_factory=dict)
    variables: tuple[str, ...] = ()
    """The names among the fixed values, the axes and the ties that are the user's own."""
    for_method: dict[str, "Spec"] = field(default_factory=dict)
    """With the values that a [for.METHOD] table replaces."""
    notices: tuple[str, ...] = ()
    """How a list was understood that may have been meant as an axis."""


def load_spec(spec: SpecLike, overrides: Mapping[str, Any] | None = None) -> Spec:
    """From a path, a recipe's name or a dict. An override of None unsets a parameter."""
    overrides = {plain_name(name): value for name, value in (overrides or {}).items()}
    if isinstance(spec, Mapping):
        path, text, raw = None, "", dict(spec)
    elif isinstance(spec, str | os.PathLike):
        path = find_spec(os.fspath(spec))
        text = read_text(path)
        protect_input(path)
        raw = parse_toml(text, str(path))
    else:
        raise InputError(f"A spec is a path, a recipe's name or a dict, not {type(spec).__name__}.")
    is_overridden = bool(overrides)
    has_other_methods = "methods" in overrides
    blame = partial(_blaming, path, text, set(overrides))
    raw |= {key: overrides.pop(key) for key in ("name", "methods") if key in overrides}
    _check_nesting([raw, {"parameters": overrides}])
    document = _check_document(raw, blame)
    check_count("The spec", len(document.variables), "variables", MAX_VARIABLES)
    folder = path and path.parent
    models = {name: table for name, table in document.models.items() if name in document.methods}
    built = {name: _model(name, table, folder) for name, table in models.items()}
    with blame("methods"):
        methods = clean_methods(
            [built.get(x, x) if type(x) is str else x for x in document.methods]
        )
    known = known_parameters(methods)
    for name in document.variables:
        with blame(name):
            check_variable(name, known, methods)
            if name in document.parameters:
                raise InputError(f"{name} is given twice, as a variable and as a parameter.")
    known |= {name: variable(name) for name in document.variables}
    name, labels = document.name or (path.stem if path else "sweep"), dict[Source, str]()
    plots = [_plot_table(table) for table in document.plot]
    empty = Spec(name, methods, {}, {}, labels, plots, None, is_overridden)
    folders = {name: None if name in overrides else folder for name in SOURCES}
    shared = _given_parameters(document.variables | document.parameters, known, blame)
    checked, parameters = _filled(empty, _replaced(shared, overrides, known), known, folders, blame)
    for_method, tables = {}, {}
    for method, table in document.for_method.items():
        if method in (own.name for own in methods):
            own_blame = partial(blame, table=f"for.{method}")
            own = _given_parameters(table, known, own_blame)
            given = _replaced(_replaced(shared, own, known), overrides, known)
            for_method[method], written = _filled(empty, given, known, folders, own_blame)
            tables[method] = {key: written[key] for key in own if key in written}
        elif not has_other_methods:
            advice = suggest(method, [own.name for own in methods])
            with blame("methods"):
                raise InputError(f"[for.{method}] names none of the spec's methods. {advice}")
    variables = {own: parameters.pop(own) for own in document.variables if own in parameters}
    parts: dict[str, Any] = {"name": name, "description": document.description}
    parts |= {"methods": [method.name for method in methods], "variables": variables}
    parts |= {"parameters": parameters, "for": tables, "models": models, "plot": plots}
    written = _as_json({key: own for key, own in parts.items() if own or key == "parameters"})
    checked = replace(checked, notices=tuple(_list_notices(checked.fixed, overrides, known)))
    return replace(checked, document=written, variables=tuple(variables), for_method=for_method)


def _model(name: str, table: Mapping[str, Any], folder: Path | None) -> Method:
    from widesweep.spec.models import model_method  # few specs need what it imports

    return model_method(name, table, folder)


def _list_notices(
    fixed: Mapping[str, Any], overrides: Mapping[str, Any], known: Mapping[str, Parameter]
) -> Iterator[str]:
    for name, value in fixed.items():
        rule = known[name]
        if rule.is_list and not rule.increasing and rule.kind != "schedule" and len(value) > 1:
            has_groups = any(isinstance(own, tuple) for own in value)
            if has_groups or name in overrides:
                groups = f" That is one task, with {len(value)} groups of labels as its classes."
                yield (
                    f"{name} = {json.dumps(value)} is one value, not an axis.{groups * has_groups} "
                    "To compare several values, run each on the same store."
                )


def _filled(
    spec: Spec,
    given: Mapping[str, Any],
    known: Mapping[str, Parameter],
    folders: Mapping[str, Path | None],
    blame: Blame,
) -> tuple[Spec, dict[str, Any]]:
    """The spec with these values, and how a document writes them."""
    for name, value in given.items():
        with blame(name):
            check_written(known[name], value)
    count = sum(count_values(own) for name, own in given.items() if name not in SOURCES)
    check_count("The spec", count, "values on all its axes", MAX_VALUES)
    expressions = {name: own for name, own in given.items() if is_expression(known[name], own)}
    values: dict[str, tuple[Any, ...]] = {}
    for name in [name for name in given if name not in (*SOURCES, *expressions)]:
        with blame(name):
            values[name] = clean_values(known[name], given[name])
    ties = tie_up(expressions, known, values, blame)
    for name in [name for name, tie in ties.items() if not tie.follows]:  # such as "1/3"
        values[name] = (ties.pop(name).values({}).item(),)
    options = {key: own[0] for key, own in values.items() if known[key] is READER_OPTIONS.get(key)}
    for name in filter(given.__contains__, SOURCES):
        with blame(name):
            if name == "dataset":
                values[name] = open_datasets(given[name], folders[name], options, spec.labels)
            else:
                values[name] = open_starts(given[name], folders[name], spec.labels)
        for path in _paths_in(given[name]):
            protect_input((folders[name] or Path()) / os.path.expanduser(path))
    fixed = {name: own[0] for name, own in values.items() if len(own) == 1}
    axes = {name: own for name, own in values.items() if len(own) > 1}
    written = _written_parameters(given, values, spec.labels)
    return replace(spec, fixed=fixed, axes=axes, ties=ties), written


@contextmanager
def _blaming(
    path: Path | None, text: str, overridden: set[str], name: str, table: str = ""
) -> Iterator[None]:
    """Say where in the file a bad value stands."""
    try:
        yield
    except InputError as error:
        if path is None or name in overridden:
            raise
        line = line_of(text, name, table) or line_of(text, name)
        raise InputError(f"{path}{f', line {line}' if line else ''}: {error}") from None


def _check_nesting(level: list[Any]) -> None:
    for _ in range(MAX_NESTING):
        parts = (own.values() if isinstance(own, dict) else own for own in level)
        found = {id(x): x for some in parts for x in some if isinstance(x, (dict, list, tuple))}
        level = list(found.values())
    if level:
        raise InputError(TOO_DEEP)


def _check_document(raw: dict[str, Any], blame: Blame) -> _Document:
    for key in raw:
        if key not in _KEYS:
            is_parameter = plain_name(str(key)) in known_parameters()
            advice = suggest(key, _KEYS)
            with blame(plain_name(str(key))):
                raise InputError(
                    f"Unknown key {key!r}. "
                    + ("A parameter belongs under [parameters]." if is_parameter else advice)
                )
    if isinstance(raw.get("methods"), str | Method):
        raw["methods"] = [raw["methods"]]
    if isinstance(raw.get("plot"), Mapping):
        raw["plot"] = [raw["plot"]]
    try:
        return _Document.model_validate(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        with blame(key):
            if problem["type"] == "missing":
                raise InputError(
                    'The spec needs methods, above [parameters], as in methods = ["nngp"].'
                ) from None
            raise InputError(f"{key} = {problem['input']!r:.80}: {problem['msg']}.") from None


def _given_parameters(
    written: Mapping[str, Any], known: Mapping[str, Parameter], blame: Blame
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for spelling, value in written.items():
        name = plain_name(spelling)
        with blame(name):
            if name in given:
                raise InputError(f"{name} is given twice, once as {spelling}.")
            if value is not None:
                given[name] = value
                check_names(given, known)
    return given


def _replaced(
    given: Mapping[str, Any], overrides: Mapping[str, Any], known: Mapping[str, Parameter]
) -> dict[str, Any]:
    named = {name for name, value in overrides.items() if value is not None}
    check_names(named, known)
    for name in overrides:
        check_names([name], known)
    # An override of P_over_d replaces P.
    rivals = {own for group in EXCLUSIVE if not named.isdisjoint(group) for own in group}
    kept = {name: value for name, value in given.items() if name not in rivals - named}
    return {name: value for name, value in {**kept, **overrides}.items() if value is not None}


def _plot_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Greek names become plain wherever they name an axis."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return plain_name(value) if isinstance(value, str) and len(value) < 12 else value

    def entry(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {plain(name): item for name, item in value.items()}
        return value if re.search("title|label|name|file", key) else plain(value)

    return {key: entry(key, value) for key, value in table.items()}


def _written_parameters(
    given: Mapping[str, Any], values: Mapping[str, tuple[Any, ...]], labels: Mapping[Source, str]
) -> dict[str, Any]:
    """Ranges stay ranges, so that a long axis takes one line. Files keep their paths."""
    written: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping) and name != "dataset":
            written[name] = dict(value)
            continue
        own = [
            labels[item] if isinstance(item, Source) else item for item in values.get(name, [value])
        ]
        if name == "dataset" and all(map(_is_path, datasets_in(value))):
            own = sorted(set(map(os.fspath, datasets_in(value))))
        elif name == "dataset" and all(map(_is_files, datasets_in(value))):
            own = datasets_in(value)
        if name != "dataset" and isinstance(value, list | tuple):
            own = [list(value)] if any(isinstance(item, Mapping) for item in value) else own
        written[name] = own[0] if len(own) == 1 else own
    return written


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _paths_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return _paths_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [path for own in value for path in _paths_in(own)]
    return [os.fspath(value)] if _is_path(value) else []


def _is_files(value: Any) -> bool:
    """A path, or a table of them such as { train = "a.csv", test = "b.csv" }."""
    return all(map(_is_files, value.values())) if isinstance(value, dict) else _is_path(value)


def _as_json(document: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(document, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return dict(json.loads(text, parse_constant=lambda word: str(float(word))))
