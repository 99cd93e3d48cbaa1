"""What a module's source works each global out from: the environment, or facts of the machine."""

import ast
import re
from collections.abc import Iterable, Iterator

from askmesh.pickling.definitions import ENVIRONMENT_NAMES

Origins = dict[tuple[str, ...], set[str]]
"""For each name, class attribute or key: the variables that it comes from, and maybe `MACHINE`."""

MACHINE = "<machine>"
PUT_IN = "<put in>"
"""Goes before a variable that is put into a global later, as by `session.headers["Key"] = …`."""
_PUTS = re.compile("update|set|add|append|insert|extend|mount|config|login|auth")
_ASKS_THE_MACHINE = frozenset(
    {"is_available", "device_count", "cpu_count", "getpid", "mkdtemp", "gettempdir", "which"}
)


def origins_of(module: ast.Module) -> Origins:
    origins: Origins = {}
    for place, expressions in _assignments(module, (), ()):
        if found := {one for node in expressions for one in _origins(node, origins)}:
            origins.setdefault(place, set()).update(found)
    for place, value in _changes(module.body):
        if found := {PUT_IN + one for one in _origins(value, origins) if PUT_IN not in one}:
            origins.setdefault(place, set()).update(found)
    return origins


def is_never_true(test: ast.expr) -> bool:
    """While its module is being imported."""
    return bool(re.fullmatch(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'", ast.unparse(test)))


def _changes(nodes: Iterable[ast.AST]) -> Iterator[tuple[tuple[str, ...], ast.expr]]:
    """Each global that the top level puts something into, with what that is."""
    for node in nodes:
        match node:
            case ast.Assign(
                [ast.Attribute(target, key) | ast.Subscript(target, ast.Constant(key))], value
            ):
                for place in _global_of(target):
                    yield from ((place, value), ((*place, str(key)), value))
            case ast.Expr(ast.Call(ast.Attribute(target, method)) as call) if _PUTS.match(method):
                yield from ((place, call) for place in _global_of(target))
            case ast.If(test, _, otherwise) if is_never_true(test):
                yield from _changes(otherwise)
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _changes(ast.iter_child_nodes(node))


def _global_of(target: ast.expr) -> Iterator[tuple[str]]:
    names = list(_dotted_names(target))
    if names and ENVIRONMENT_NAMES.isdisjoint(names):
        yield (names[-1],)


_Assignment = tuple[tuple[str, ...], tuple[ast.expr, ...]]


def _assignments(
    scope: ast.AST, above: tuple[str, ...], tests: tuple[ast.expr, ...]
) -> Iterator[_Assignment]:
    """Each place, with its value and the tests that lead to it."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value is not None:
                    yield from _with_keys((*above, name), value, tests)
            case ast.ClassDef(name):
                yield from _assignments(node, (*above, name), tests)
            case ast.If(test):
                yield from _assignments(node, above, (*tests, test))
            case ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _assignments(node, above, tests)


def _with_keys(
    place: tuple[str, ...], value: ast.expr, tests: tuple[ast.expr, ...]
) -> Iterator[_Assignment]:
    yield place, (value, *tests)
    if isinstance(value, ast.Dict):
        for key, inner in zip(value.keys, value.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield from _with_keys((*place, key.value), inner, tests)


def _origins(expression: ast.expr, known: Origins) -> Iterator[str]:
    waiting: list[ast.AST] = [expression]
    while waiting:
        match node := waiting.pop():
            case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if (name,) in known:
                yield from known.get((name, key), ())
                continue
            case ast.Subscript(reader, ast.Constant(str(name))) | ast.Call(
                reader, [ast.Constant(str(name)), *_]
            ) if not ENVIRONMENT_NAMES.isdisjoint(_dotted_names(reader)):
                yield name
            case ast.Call(function) if not _ASKS_THE_MACHINE.isdisjoint(_dotted_names(function)):
                yield MACHINE
            case ast.Name(name):
                yield from known.get((name,), ())
        waiting += ast.iter_child_nodes(node)


def _dotted_names(node: ast.expr) -> Iterator[str]:
    """Those of `os.environ.get`, from the right."""
    while isinstance(node, ast.Attribute):
        yield node.attr
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
