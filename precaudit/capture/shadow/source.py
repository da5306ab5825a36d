"""The syntax tree of a source file, indexed to follow a value through it."""

import ast
import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from precaudit.capture.intercept.sites import is_library

End = tuple[int | None, int | None]
"""The line and column where an expression ends. Its start, Python moves in calls over several lines."""
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Variable = tuple[ast.AST | None, str]
"""A name in the function that binds it, or in the module. An attribute goes by its own name, in no scope."""
_FETCHING = "vars", "attrgetter", "__getattribute__", "asdict", "astuple", "getmembers"


class Source:
    def __init__(self, file: str, tree: ast.Module) -> None:
        self.file, self.tree = file, tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.expressions: dict[End, list[ast.expr]] = defaultdict(list)
        """Those that end at one place, the outermost first."""
        self.functions: dict[int, list[Function]] = defaultdict(list)
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)
        """By the name of the function or method."""
        self.imports: set[str] = set()
        """Each part of the dotted names that it imports, or imports from."""
        self.parameters: set[Variable] = set()
        self._locals: dict[ast.AST, set[str]] = defaultdict(set)
        for node in self.parents:
            self._index(node)
        for node in self.parents:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._locals[self.scope(node)] -= set(node.names)
        self.loads: dict[Variable, list[ast.expr]] = defaultdict(list)
        self.stores: dict[Variable, list[ast.expr]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, (ast.Name, ast.Attribute)) and not self._is_method(node):
                table = self.loads if isinstance(node.ctx, ast.Load) else self.stores
                table[self.variable(node)].append(node)

    def _index(self, node: ast.AST) -> None:
        if isinstance(node, ast.expr):
            self.expressions[node.end_lineno, node.end_col_offset].append(node)
        if isinstance(node, ast.Call):
            self.calls[called(node)].append(node)
        elif isinstance(node, Function):
            decorators: list[ast.expr] = getattr(node, "decorator_list", [])
            self.functions[(decorators[0] if decorators else node).lineno].append(node)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                self.imports.update(name.split("."))
        elif isinstance(node, ast.arg):
            self._locals[self.scope(node)].add(node.arg)
            self.parameters.add((self.scope(node), node.arg))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self._locals[self.scope(node)].add(node.id)

    def _is_method(self, node: ast.expr) -> bool:
        """`x.sum()` does not read what `meter.sum` holds."""
        return isinstance(node, ast.Attribute) and getattr(self.parents[node], "func", None) is node

    def scope(self, node: ast.AST) -> ast.AST:
        """The function around a node, or the module."""
        return next(self._scopes(node))

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        while node is not self.tree:
            node = self.parents[node]
            if isinstance(node, (Function, ast.Module)):
                yield node

    def variable(self, node: ast.Name | ast.Attribute) -> Variable:
        if isinstance(node, ast.Attribute):
            return None, node.attr
        return next((s for s in self._scopes(node) if node.id in self._locals[s]), self.tree), node.id

    def may_import(self, other: "Source") -> bool:
        path = Path(other.file)
        # A package may pass on the names of its modules. A plain folder does not.
        by_its_package = path.parent.name in self.imports and path.with_name("__init__.py").exists()
        return by_its_package or not self.imports.isdisjoint((path.stem, "__main__"))

    def fetches(self, name: str) -> Iterator[ast.expr]:
        """The expressions that may give an attribute of this name without spelling it as one."""
        yield from self.loads.get((None, "__dict__"), ())
        for function in _FETCHING:
            yield from self.calls.get(function, ())
        for call in self.calls.get("getattr", ()):
            if all(asked.value == name for asked in call.args[1:2] if isinstance(asked, ast.Constant)):
                yield call

    def builtin_calls(self, *names: str) -> list[ast.Call]:
        """Without the methods of those names, such as `model.eval()`."""
        return [
            call for name in names for call in self.calls.get(name, ()) if isinstance(call.func, ast.Name)
        ]

    def running(self, frame: FrameType) -> ast.expr | None:
        """The expression that a frame is evaluating."""
        _, end_line, column, end_column = positions(frame.f_code)[frame.f_lasti // 2]
        found = self.expressions.get((end_line, end_column), [])
        # In a method call over several lines, the position starts at the method's name.
        calls = (node for node in reversed(found) if isinstance(node, ast.Call))
        return next((node for node in found if node.col_offset == column), None) or next(calls, None)


def called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@lru_cache(maxsize=256)
def positions(code: CodeType) -> list[tuple[int | None, int | None, int | None, int | None]]:
    return list(code.co_positions())


def source_of(code: CodeType) -> Source | None:
    """None if the text is not at hand, as for `python -c`."""
    return _source_of(code, code.co_filename)


@lru_cache(maxsize=256)
def _source_of(code: CodeType, file: str) -> Source | None:
    """Code objects of two files can be equal, so the file is part of the key."""
    return _parsed(file, "".join(linecache.getlines(file)))


def own_sources(frame: FrameType) -> set[Source]:
    """The user's files that are imported or have a running call."""
    codes = {running.f_code for running, _ in traceback.walk_stack(frame)}
    running = {source_of(code) for code in codes if not is_library(code.co_filename)}
    return {source for source in running if source} | _imported(len(sys.modules))


@lru_cache(maxsize=1)
def _imported(modules: int) -> set[Source]:
    """The number of `modules` only tells the cache when to look again."""
    found = set()
    for module in list(sys.modules.values()):
        # A lazy module imports its contents when it is asked for any attribute.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and not is_library(file):
            found.add(_parsed(file, "".join(linecache.getlines(file))))
    return {source for source in found if source}


@lru_cache(maxsize=1024)
def _parsed(file: str, text: str) -> Source | None:
    try:
        return Source(file, ast.parse(text)) if text else None
    except (SyntaxError, ValueError):
        return None
