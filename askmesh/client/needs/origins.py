"""What a module's source works each global out from: the environment, or facts of the machine."""

import ast
from collections.abc import Iterator

from askmesh.pickling.definitions import ENVIRONMENT_NAMES

Origins = dict[tuple[str, ...], set[str]]
"""For each name, class attribute or key: the variables that it comes from, and maybe `MACHINE`."""

MACHINE = "<machine>"
PUT_IN = "<put in>"
"""Goes before a variable that is put into a global later, as by `session.headers["Key"] = …`."""
_ASKS_THE_MACHINE = frozenset(
    {"is_available", "device_count", "cpu_count", "getpid", "mkdtemp", "gettempdir", "which"}
)


def origins_of(module: ast.Module) -> Origins:
    origins: Origins = {}
    for place, expressions in _assignments(module, (), ()):
        if found := {one for node in expressions for one in _origins(node, origins)}:
            origins.setdefault(place, set()).update(found)
    for name, value in _changes(module):
        if found := {PUT_IN + one for one in _origins(value, origins) if PUT_IN not in one}:
            origins.setdefault((name,), set()).update(found)
    return origins


def _changes(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign([ast.Attribute(target) | ast.Subscript(target)], value) | ast.Expr(
                ast.Call(ast.Attribute(target)) as value
            ):
                yield from ((name, value) for name in list(_dotted_names(target))[-1:])
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _changes(node)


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
