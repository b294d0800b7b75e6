"""The methods of a spec, and how a user's own ones travel to the workers."""

import dataclasses
import functools
import io
import pickle
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast

import cloudpickle

from widesweep.spec.fingerprints import fingerprint, is_users
from widesweep_pipeline.errors import InputError
from widesweep_pipeline.method import Method
from widesweep_pipeline.outputs import SAMPLE_DIMS
from widesweep_pipeline.parameters.table import SHARED_PARAMETERS
from widesweep_pipeline.registry import built_in_methods, find_method, options_of
from widesweep_storage.status import LONG_NAMES

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_BUILT_IN_DIMS = ("time", "time2", "lag", "output", *SAMPLE_DIMS)
_CACHED = type(functools.cache(len))
_REGISTRY = threading.RLock()  # cloudpickle has one list of modules for the whole process
_before_use: dict[str, str] = {}
"""For the fingerprint of a method that has changed its own globals, the one that it had before."""


def clean_methods(entries: Sequence[Any]) -> tuple[Method, ...]:
    if not entries:
        raise InputError(f"methods = []: choose from {', '.join(built_in_methods())}.")
    methods: dict[str, Method] = {}
    for method in map(find_method, entries):
        if not is_built_in(method):
            check_names_of(method)
        if methods.setdefault(method.name.lower(), method) is not method:
            raise InputError(f"Two methods are called {method.name!r}. Rename one.")
    options_of(methods.values())  # refuses one name with two meanings
    return tuple(methods.values())


def is_built_in(method: Method) -> bool:
    return built_in_methods().get(method.name) is method


def check_names_of(method: Method) -> None:
    """Of a user's method. They become folders of the store, where case may not count."""
    dims = dict.fromkeys(dim for output in method.outputs for dim in output.dims)
    names = [
        *(dim for dim in dims if dim not in _BUILT_IN_DIMS),
        *(option.name for option in method.options),
        *(output.name for output in method.outputs),
    ]
    for name in (method.name, *names):
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r}: a name has letters, digits and _, and starts with a letter."
            )
    if re.search(r"_v\d+$", method.name):
        raise InputError(f"The method name {method.name!r} must not end like _v2.")
    if method.name.lower() in built_in_methods():
        raise InputError(f"{method.name!r} is a built-in method. Give yours a name of its own.")
    if not isinstance(method.version, int) or method.version < 0:
        raise InputError(f"The version of {method.name} must be a whole number.")
    fixed = (*SHARED_PARAMETERS, *LONG_NAMES, *_BUILT_IN_DIMS)
    taken = {name.lower(): name for name in fixed}
    if method.continuation is not None:
        taken["continued_from"] = "continued_from"
    for name in names:
        if name.lower() in taken:
            raise InputError(
                f"In {method.name}, the name {name!r} is taken by the parameter, output or "
                f"dimension {taken[name.lower()]!r}. Choose another."
            )
        taken[name.lower()] = name


def method_fingerprint(method: Method) -> str:
    """Of all that a user has put into a method. A built-in method has none."""
    if is_built_in(method):
        return ""
    found = fingerprint(method)
    return _before_use.get(found, found)


@contextmanager
def used_here(method: Method) -> Iterator[None]:
    """What a method does to its own globals in this process, as to a cache, is no edit."""
    before = method_fingerprint(method)
    try:
        yield
    finally:
        if (after := method_fingerprint(method)) != before:
            _before_use[after] = before


def pack_method(method: Method) -> str | bytes:
    """A built-in method goes by name. Any other takes along the code that workers cannot import."""
    if is_built_in(method):
        return method.name
    # Without its cached rules: the shared ones must be the worker's own, and not copies.
    return pickled_with_code(dataclasses.replace(method), f"The method {method.name}")


@functools.lru_cache(maxsize=8)
def unpack_method(packed: str | bytes) -> Method:
    return find_method(packed) if isinstance(packed, str) else cast(Method, pickle.loads(packed))


@contextmanager
def _users_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name not in registered
        if str(vars(module).get("__file__")).endswith(".py") and is_users(vars(module))
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def pickled_with_code(thing: Any, what: str) -> bytes:
    """With whatever it uses of the user's own modules."""
    with _REGISTRY, _users_modules_by_value():
        try:
            _Pickler(file := io.BytesIO()).dump(thing)
        except Exception as error:
            raise InputError(
                f"{what} cannot be sent to the workers: {error}. A function that is sent must "
                "not hold open files, locks or connections."
            ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        """A function under `functools.cache` would go by its name, which no worker knows."""
        if type(thing) is _CACHED and is_users(
            getattr(thing.__wrapped__, "__globals__", vars(sys))
        ):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        return super().reducer_override(thing)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
