"""Can a value that Python has read reach an op or a branch? The source code is asked, and it fails safe.

The answer is no only if every use of the value is followed to its end: to a print, a logger, or nowhere. A
use that is not understood is a yes. The order of statements is ignored, which errs the same way.

Arithmetic needs no answer, since `a * b` is an op only if one of them is a tensor. Those expressions are
listed, and an op that later runs under one of them is known to have been reached.
"""

import ast
import builtins
import inspect
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from precaudit.capture.intercept.sites import is_library
from precaudit.capture.shadow.source import Source, called, own_sources, source_of

Expression = tuple[str, int | None, int | None]
"""A file, and the line and column where an expression in it ends."""

_MOST_USES = 500
"""A value with more uses is not merely logged. This bounds the time of one read to a few milliseconds."""
_READS = frozenset({"item", "tolist", "numpy", "float", "int", "bool"})
"""Calls whose result is the value that was read. Any other call may have used the value on the way."""
_KEEPING_NOTHING = frozenset(
    """print float int bool str repr format round abs sum min max len list tuple dict sorted zip
    enumerate""".split()  # noqa: SIM905
)
"""Built-in functions that pass their arguments on to nothing but their result, or the screen."""
_NUMPY_STATISTICS = frozenset({"mean", "std", "median", "sum", "min", "max", "array"})
_LOGGING_PACKAGES = frozenset(
    {"logging", "warnings", "tqdm", "rich", "wandb", "mlflow", "tensorboardX", "json", "math", "statistics"}
)
"""They display or store what they are given, or only compute a result from it."""
_TENSORBOARD = "torch.utils.tensorboard"
_COLLECTING = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault"})
_NEW_CONTAINERS = frozenset({"list", "dict", "set", "deque", "defaultdict", "Counter"})
_COMPREHENSIONS = frozenset({"<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"})


@dataclass
class Reach:
    unclear: bool = False
    """It decides a branch, or goes where it cannot be followed."""
    unchanged: set[Expression] = field(default_factory=set)
    """The expressions that take the value itself."""
    changed: set[Expression] = field(default_factory=set)
    """Those that take something that was computed from it."""


@dataclass(frozen=True)
class _Use:
    """An expression that holds the value, or something that was computed from it."""

    source: Source
    node: ast.AST
    names: Mapping[str, Any]
    """What is known of the variables around it."""
    unchanged: bool = False
    frame: FrameType | None = None
    """The running call that it is part of, to whose caller a returned value goes."""
    entered: bool = False
    """It is in a function that was followed from a call, and the result of that call is followed anyway."""


def reach(frame: FrameType, *, as_text: bool = False) -> Reach:
    """Follow the value of the expression that `frame` is evaluating. It may read a tensor `as_text`."""
    while as_text and frame.f_back and _only_displays(frame):
        frame = frame.f_back
    follower = _Follower(frame)
    follower.start(as_text)
    for _ in range(_MOST_USES):
        if not follower.todo:
            return follower.found
        follower.step(follower.todo.popleft())
    return replace(follower.found, unclear=True)


class _Follower:
    def __init__(self, frame: FrameType) -> None:
        self.frame, self.found = frame, Reach()
        self.todo: deque[_Use] = deque()
        self._seen: set[object] = set()

    def start(self, as_text: bool) -> None:
        use = _running(self.frame)
        if use is None:
            self.found.unclear = True
            return
        is_read = isinstance(use.node, ast.Call) and called(use.node) in _READS
        if is_read or isinstance(use.node, (ast.FormattedValue, ast.JoinedStr)):
            self._add(replace(use, unchanged=is_read))
            return
        if as_text and _formats(use):
            self._add(use)
            return
        # As in `x.add_(y, alpha=tensor)`, where the read and the op are one expression.
        self.found.unclear = True
        self._pass_on(replace(use, unchanged=True), use.node)

    def _add(self, use: _Use) -> None:
        key = use.node, use.unchanged, use.frame, use.entered
        if key not in self._seen:
            self._seen.add(key)
            self.todo.append(use)

    def _pass_on(self, use: _Use, taker: ast.AST, *, unchanged: bool = False) -> None:
        """`taker` is given the value, and so its own result may depend on it."""
        if isinstance(taker, (ast.Call, ast.BinOp, ast.Subscript, ast.Compare, ast.AugAssign)):
            reached = self.found.unchanged if use.unchanged else self.found.changed
            reached.add((use.source.file, taker.end_lineno, taker.end_col_offset))
        if not isinstance(taker, ast.stmt):
            self._add(replace(use, node=taker, unchanged=use.unchanged and unchanged))

    def step(self, use: _Use) -> None:
        """Take the value one level up the syntax tree."""
        node, parent = use.node, use.source.parents[use.node]
        match parent:
            case ast.Expr():
                pass
            case ast.Assert():  # it ends the run, unless it is caught
                self.found.unclear = self.found.unclear or _is_tried(use.source, parent)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                pass
            case ast.Assign():
                for target in parent.targets:
                    self._bind(use, target, parent)
            case ast.AnnAssign() | ast.NamedExpr():
                self._bind(use, parent.target, parent)
                self._pass_on(use, parent, unchanged=True)
            case ast.AugAssign():
                self._pass_on(use, parent)
                self._bind(replace(use, unchanged=False), parent.target, parent)
            case ast.comprehension() if node is parent.iter:
                self._bind(replace(use, unchanged=False), parent.target, parent)
                self._pass_on(use, use.source.parents[parent])
            case ast.Return() | ast.Lambda():
                self._return(use)
            case ast.Call():
                self._call(use, parent)
            case ast.keyword():
                self._pass_on(use, parent, unchanged=parent.arg is not None)
            case ast.IfExp() if node is not parent.test:
                self._pass_on(use, parent)
            case ast.IfExp() | ast.BoolOp() | ast.Yield() | ast.YieldFrom() | ast.Await():
                self.found.unclear = True
                self._pass_on(use, parent)
            case ast.Subscript(ctx=ast.Store() | ast.Del()) if node is parent.slice:
                self.found.unclear = True
                self._pass_on(use, parent)
            case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                pass  # something is stored in the container that holds the value
            case ast.expr():
                self._pass_on(use, parent)
            case _:  # `if`, `while`, `for`, `with`, `match`, a comprehension's filter
                self.found.unclear = True

    # ---- variables

    def _bind(self, use: _Use, target: ast.AST, statement: ast.AST) -> None:
        """The value is put into a variable, an attribute or a container."""
        match target:
            case ast.Tuple() | ast.List():
                for item in target.elts:
                    self._bind(replace(use, unchanged=False), item, statement)
            case ast.Starred():
                self._bind(use, target.value, statement)
            case ast.Subscript():
                self.found.changed.add((use.source.file, target.end_lineno, target.end_col_offset))
                self._collect(use, target.value)
            case ast.Name():
                # `+=` changes a list or an array in place, for all who hold it.
                if isinstance(statement, ast.AugAssign) and not _is_private(use.source, target):
                    self.found.unclear = True
                self._load_variable(use, target)
            case ast.Attribute():
                if not _is_meter(use.source, target):
                    self.found.unclear = True
                self._load_attribute(use, target.attr)

    def _collect(self, use: _Use, container: ast.AST) -> None:
        """The value is added to a container, which other code must not know by another name."""
        while isinstance(container, ast.Subscript):
            container = container.value
        if not isinstance(container, (ast.Name, ast.Attribute)):
            self.found.unclear = True
            return
        if not _is_private(use.source, container):
            self.found.unclear = True
        self._bind(replace(use, unchanged=False), container, container)

    def _load_variable(self, use: _Use, name: ast.Name) -> None:
        source, here = use.source, use.source.scope(use.node)
        variable = source.variable(name)
        is_global = variable[0] is source.tree

        def calls_in_sight(*functions: str) -> list[ast.Call]:
            calls = source.builtin_calls(*functions)
            return [call for call in calls if is_global or source.scope(call) is variable[0]]

        if calls_in_sight("eval", "exec") or (is_global and self._is_imported(source, name.id)):
            self.found.unclear = True
        tables = [call for call in calls_in_sight("globals", "locals", "vars") if not call.args]
        for node in (*source.loads.get(variable, ()), *tables):
            if use.source.scope(node) is here:
                self._add(replace(use, node=node))
            else:
                self._add(_Use(use.source, node, _globals(use), use.unchanged))

    def _is_imported(self, source: Source, name: str) -> bool:
        """Whether another of the user's files may take a global variable from this one."""
        for other in self._sources - {source}:
            spelled = {name, "*"} & other.imports or (None, name) in other.loads
            if other.may_import(source) and (spelled or any(other.fetches(name))):
                return True
        return False

    def _load_attribute(self, use: _Use, name: str) -> None:
        """Whatever object it is of, in any of the user's files."""
        # Once the answer is yes, only the expressions are still wanted, and one file is worth the time.
        for source in {use.source} if self.found.unclear else self._sources | {use.source}:
            names = _globals(use) if source is use.source else {}
            for node in (*source.loads.get((None, name), ()), *source.calls.get(name, ())):
                self._add(_Use(source, node, names, use.unchanged))
            # Nearly every program has a `getattr` somewhere, so it counts where this object is likely to be.
            if source in (use.source, source_of(self.frame.f_code)) or source.may_import(use.source):
                for node in source.fetches(name):
                    self._add(_Use(source, node, names))

    @cached_property
    def _sources(self) -> set[Source]:
        return own_sources(self.frame)

    # ---- functions

    def _return(self, use: _Use) -> None:
        if use.entered:
            return
        if use.frame is not None:
            caller = _running(use.frame.f_back) if use.frame.f_back else None
            if caller is None or not _calls(caller, use.frame):
                # Compiled code lies in between, as for the `key` of a sort, or a wrapper that is not known.
                self.found.unclear = True
            if caller is not None:
                self._add(replace(caller, unchanged=use.unchanged))
            return
        function = use.source.scope(use.node)
        is_method = isinstance(use.source.parents.get(function), ast.ClassDef)
        if is_method and isinstance(function, ast.FunctionDef) and not function.name.startswith("__"):
            self._load_attribute(use, function.name)  # such as a meter's average
        else:
            self.found.unclear = True

    def _call(self, use: _Use, call: ast.Call) -> None:
        name = called(call)
        if use.node is call.func:  # a method of the value, or of a container that holds it
            self._pass_on(replace(use, unchanged=False), call)
            return
        function, bound = _callee(call.func, use.names)
        if _keeps_nothing(call, function, use.names):
            self._pass_on(use, call, unchanged=function is float)
            return
        self._pass_on(use, call)
        if isinstance(function, FunctionType) and not is_library(function.__code__.co_filename):
            self._enter(use, call, function, bound)
        elif name in _COLLECTING and isinstance(call.func, ast.Attribute):
            self._collect(use, call.func.value)
        else:
            self.found.unclear = True

    def _enter(self, use: _Use, call: ast.Call, function: FunctionType, bound: list[Any]) -> None:
        """Follow an argument into one of the user's own functions."""
        code = function.__code__
        source = source_of(code)
        definitions = source.functions.get(code.co_firstlineno, []) if source else []
        if isinstance(use.node, ast.keyword):
            parameter = use.node.arg
        elif any(isinstance(argument, ast.Starred) for argument in call.args):
            parameter = None
        else:
            positional = code.co_varnames[len(bound) : code.co_argcount]
            parameter = dict(zip(call.args, positional, strict=False)).get(use.node)  # type: ignore[call-overload]
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if source is None or not definitions or parameter not in named:
            self.found.unclear = True
            return
        names = function.__globals__ | dict.fromkeys((*code.co_varnames, *code.co_freevars))
        names |= dict(zip(code.co_varnames, bound, strict=False))
        for definition in definitions:
            for node in source.loads.get((definition, parameter), ()):
                entered = source.scope(node) is definition
                self._add(_Use(source, node, names, use.unchanged, entered=entered))


def _running(frame: FrameType) -> _Use | None:
    """The expression that a frame is evaluating. None if its source is not at hand."""
    source = source_of(frame.f_code)
    node = source.running(frame) if source else None
    if source is None or node is None:
        return None
    names = _variables(frame)
    # A comprehension has a frame of its own, but is a part of the function around it.
    owner: FrameType | None = frame
    while owner is not None and owner.f_code.co_name in _COMPREHENSIONS:
        outer = owner.f_back
        owner = outer if outer is not None and owner.f_code in outer.f_code.co_consts else None
    if owner is not None and owner is not frame:
        names = _variables(owner) | names
    return _Use(source, node, names, frame=owner)


def _variables(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict:
        # Before Python 3.13 the frame keeps this copy of its variables, which would keep tensors alive.
        found = frame.f_globals | own
        for name in [name for name, value in own.items() if isinstance(value, Tensor)]:
            del own[name]
        return found
    return {**frame.f_globals, **own}


def _globals(use: _Use) -> Mapping[str, Any]:
    """For another function of the same file: the modules, which its own variables will hardly hide."""
    return {name: value for name, value in use.names.items() if isinstance(value, ModuleType)}


def _calls(caller: _Use, frame: FrameType) -> bool:
    """Whether the expression is a plain call of the function that `frame` runs."""
    if not isinstance(caller.node, ast.Call):
        return False
    function, _ = _callee(caller.node.func, caller.names)
    return isinstance(function, FunctionType) and function.__code__ is frame.f_code


def _only_displays(frame: FrameType) -> bool:
    """Whether it is torch's or a logger's, on the way from the user's line to a tensor's text."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in _LOGGING_PACKAGES or package == "torch"


def _formats(use: _Use) -> bool:
    """Whether the text that an expression asks for goes only to its result, or to the screen."""
    match use.node:
        case ast.BinOp(left=ast.Constant(), op=ast.Mod()):
            return True
        case ast.Call(func=ast.Attribute(value=ast.Constant(), attr="format")):
            return True
        case ast.Call() as call:
            return _keeps_nothing(call, _callee(call.func, use.names)[0], use.names)
    return False


def _is_tried(source: Source, node: ast.AST) -> bool:
    while node in source.parents:
        node = source.parents[node]
        if isinstance(node, ast.Try) and node.handlers:
            return True
    return False


def _is_private(source: Source, holder: ast.Name | ast.Attribute) -> bool:
    """Whether a variable only ever holds constants and containers that were made for it."""
    variable = source.variable(holder)
    if variable in source.parameters:
        return False
    stores = source.stores.get(variable, [])
    for store in stores:
        statement = source.parents[store]
        if not isinstance(statement, ast.AugAssign) and not _is_new(_assigned(source, store)):
            return False
    return bool(stores)


def _assigned(source: Source, target: ast.AST) -> ast.expr | None:
    """What an assignment gives to one of its targets, also as in `a, b = [], 0`."""
    parent = source.parents[target]
    if isinstance(parent, ast.AnnAssign) or (isinstance(parent, ast.Assign) and len(parent.targets) == 1):
        return parent.value
    if isinstance(parent, ast.Tuple):
        values = _assigned(source, parent)
        if isinstance(values, ast.Tuple) and len(values.elts) == len(parent.elts):
            return values.elts[parent.elts.index(target)]  # type: ignore[arg-type]
    return None


def _is_new(value: ast.expr | None) -> bool:
    match value:
        case ast.Constant():
            return True
        case ast.List() | ast.Set():
            return all(map(_is_new, value.elts))
        case ast.Dict():
            return all(map(_is_new, value.values))
        case ast.Call() if called(value) == "defaultdict":
            return len(value.args) == 1
        case ast.Call() if called(value) in _NEW_CONTAINERS:
            return not value.args
    return False


def _is_meter(source: Source, attribute: ast.Attribute) -> bool:
    """Whether it is `self.name` in a class of the user's without a base, so that no library knows of it."""
    method = source.scope(attribute)
    owner = source.parents.get(method)
    if (
        is_library(source.file)
        or not isinstance(owner, ast.ClassDef)
        or not isinstance(method, ast.FunctionDef)
    ):
        return False
    if owner.bases or not method.args.args:
        return False
    return isinstance(attribute.value, ast.Name) and attribute.value.id == method.args.args[0].arg


def _keeps_nothing(call: ast.Call, function: Any, names: Mapping[str, Any]) -> bool:
    """Whether the callee hands its arguments to no code that might compute with tensors."""
    name = called(call)
    if any(keyword.arg in ("key", "out") for keyword in call.keywords):
        return False
    if name in _KEEPING_NOTHING and function is getattr(builtins, name):
        return True
    owner = _resolve(call.func.value, names) if isinstance(call.func, ast.Attribute) else None
    if isinstance(owner, ModuleType):
        module = owner.__name__
    elif isinstance(function, FunctionType):
        module = function.__module__ or ""
    else:
        return False
    if module == "numpy":
        return name in _NUMPY_STATISTICS
    return module.partition(".")[0] in _LOGGING_PACKAGES or module.startswith(_TENSORBOARD)


def _resolve(node: ast.AST, names: Mapping[str, Any]) -> Any:
    """What a name or a chain of attributes refers to, found without running any of the user's code."""
    if isinstance(node, ast.Name):
        return names.get(node.id, getattr(builtins, node.id, None))
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_resolve(node.value, names), node.attr, None)
    return None


def _callee(node: ast.expr, names: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """What a call runs, and the object that this gets as `self`."""
    found = _resolve(node, names)
    if isinstance(found, staticmethod):
        return found.__func__, []
    if isinstance(found, FunctionType) and isinstance(node, ast.Attribute):
        owner = _resolve(node.value, names)
        if inspect.getattr_static(type(owner), node.attr, None) is found:
            return found, [owner]
    return found, []
