"""What a function or a class is made of, and which modules it reaches."""

import dis
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from importlib.util import resolve_name
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from cloudpickle import cloudpickle

_CONSTANTS = frozenset({int, float, complex, bool, type(None), str, bytes})
_CACHED_FUNCTION = type(functools.cache(len))
_NATIVE_METHODS = (
    BuiltinFunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
    MethodWrapperType,
)
_SMALL_CONSTANT_BYTES = 4096
_NUMBERS_AND_CODE = (
    *(int, float, type(None), type, FunctionType, property),
    *(functools.cached_property, GetSetDescriptorType, MemberDescriptorType),
)

IMPORTERS = frozenset({"import_module", "__import__"})
_MODULE_PICKERS = IMPORTERS | {
    *("iter_modules", "walk_packages", "runpy"),
    *("spec_from_file_location", "module_from_spec"),
}
ANY_MODULE = "*"
"""Among the modules of code that picks them as it runs."""

Definition = ModuleType | type | FunctionType | tuple[str, CodeType] | str
"""What a worker imports; the module and code of a function that travels whole; or a string among
that function's globals, which may name an environment variable."""
ENVIRONMENT_NAMES = frozenset({"environ", "environb", "getenv", "getenvb"})


def travels_whole(definition: object) -> bool:
    """Whether a worker could not import this function or class by its name."""
    return cloudpickle._lookup_module_and_qualname(definition) is None or (
        isinstance(definition, type | FunctionType)
        and not cloudpickle._should_pickle_by_reference(definition)
    )


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also carries the decorated functions that cloudpickle cannot, and `os.environ` by name."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is type(os.environ):  # a copy would give the node the user's secrets
            return getattr, (os, "environ" if value is os.environ else "environb")
        if type(value) is _CACHED_FUNCTION and travels_whole(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # it holds a lock before Python 3.12
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.memmap) and value.mode in ("r+", "w+"):
            # Writes to a worker's copy would never reach the file, so they must fail.
            return numpy.asarray, (numpy.asarray(value),), False, None, None, numpy.ndarray.setflags
        return super().reducer_override(value)

    def reduce(self, value: Any) -> Any:
        """What pickle would write for an object: a global's name, or a recipe."""
        if (reduced := self.reducer_override(value)) is not NotImplemented:
            return reduced
        if isinstance(value, type | FunctionType):
            return value.__qualname__
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def module_of(value: object, name: str) -> str:
    """Where pickle would look for a global of this name."""
    return str(cloudpickle._whichmodule(value, name) or "__main__")


def modules_of(value: Any) -> Iterator[str]:
    """The names that this one object needs. `a.b` may be a module or something in module `a`."""
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, FunctionType) and travels_whole(value):
        yield from imported_by(value.__code__, value.__globals__.get("__package__"))
        modules = (one.__name__ for _, one in _outer_variables(value) if type(one) is ModuleType)
        if picks_modules(_names_in(value.__code__).union(modules)):
            yield ANY_MODULE
    elif isinstance(value, type):
        if not travels_whole(value):
            yield value.__module__
    elif isinstance(value, _NATIVE_METHODS) and not getattr(value, "__module__", None):
        return  # it travels as an attribute of its owner, and `module_of` would search every module
    elif callable(value) and isinstance(own := getattr(value, "__name__", None), str):
        yield (module := module_of(value, own))
        if picks_modules({module, own}):  # under whatever name
            yield ANY_MODULE
    elif not travels_whole(type(value)):  # a singleton's pickle does not name its class
        yield type(value).__module__


def definitions_of(value: Any) -> Iterator[Definition]:
    """The code that this one object brings to a call. None of it keeps the object's data alive."""
    if type(value) is FunctionType and travels_whole(value):
        code = value.__code__
        yield str(value.__globals__.get("__name__")), code
        if not ENVIRONMENT_NAMES.isdisjoint(code.co_names):
            yield from (one for one in _members(value) if type(one) is str and one.isidentifier())
    elif isinstance(value, ModuleType | FunctionType):
        yield value
    elif isinstance(value, type):
        if not travels_whole(value):
            yield value
    elif callable(value):
        inner = getattr(value, "__wrapped__", None)
        if type(inner) is FunctionType and not travels_whole(value):
            yield inner


def variables_of(value: Any) -> dict[str, object]:
    """The data that travels inside a script's function or class, by the names that its code uses.

    The functions and classes that it names are left out, since they have their own.
    """
    found: Iterable[tuple[str, object]] = ()
    if type(value) is FunctionType and travels_whole(value):
        found = _variables(value)
    elif isinstance(value, type) and value.__module__ != "builtins" and travels_whole(value):
        found = (one for one in vars(value).items() if one[0] != "__doc__")
    return {name: one for name, one in found if _may_hold_text(one)}


def _may_hold_text(value: Any) -> bool:
    if type(value) is ModuleType:  # one that nothing can import is pickled whole
        return value.__name__ not in sys.modules
    if type(value) in (staticmethod, classmethod):
        return _may_hold_text(value.__func__)
    return not issubclass(type(value), _NUMBERS_AND_CODE)


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    for name in _imports(code):
        with suppress(ImportError):  # it would fail at home too
            yield resolve_name(name, package)


def picks_modules(names: Set[str]) -> bool:
    """Whether code that uses these names may choose, as it runs, which modules to load."""
    return not _MODULE_PICKERS.isdisjoint(names) or names >= {"pkgutil", "resolve_name"}


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return frozenset(code.co_names).union(*map(_names_in, inner))


@functools.lru_cache(maxsize=4096)
def _imports(code: CodeType) -> tuple[str, ...]:
    names: list[str] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            module = "." * level + step.argval
            names += [module, *(module + "." * bool(step.argval) + one for one in members or ())]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _imports(constant)
    return tuple(names)


def fixed_parts(function: object) -> list[object] | None:
    """All that its pickle is made from, or None if any of that could change in place."""
    parts: list[object] = []
    waiting, seen = [function], set()
    while waiting:
        value: Any = waiting.pop()
        parts.append(value)
        kind = type(value)
        if kind in _CONSTANTS:
            if sys.getsizeof(value) > _SMALL_CONSTANT_BYTES:  # or a cache would keep it alive
                return None
        elif kind is tuple:
            waiting += value
        elif kind is ModuleType or kind is BuiltinFunctionType:
            module = value if kind is ModuleType else value.__self__
            if type(module) is not ModuleType or module.__name__ not in sys.modules:
                return None
            # Importing a submodule adds to the pickle of a function that uses it.
            parts.append(sys.intern(str(len(sys.modules))))
        elif kind is FunctionType and travels_whole(value):
            if value not in seen:
                seen.add(value)
                waiting += _members(value)
        elif not isinstance(value, type | FunctionType | CodeType) or (
            kind is not CodeType and travels_whole(value)
        ):
            return None
    return parts


def _members(function: FunctionType) -> Iterator[object]:
    yield from (function.__code__, function.__defaults__, function.__doc__)
    yield from (function.__module__, function.__name__, function.__qualname__)
    for table in function.__kwdefaults__ or {}, function.__annotations__, function.__dict__:
        yield len(table)
        for item in table.items():
            yield from item
    for item in _outer_variables(function):
        yield from item


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from function.__dict__.items()
    yield from _outer_variables(function)


def _outer_variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code, cells = function.__code__, function.__closure__ or ()
    yield from zip(code.co_freevars, map(cloudpickle._get_cell_contents, cells), strict=True)
    for name in cloudpickle._extract_code_globals(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
