"""Acting on a module as soon as the user has imported it, and never importing it for them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


def when_imported(actions: dict[str, Action], stack: ExitStack) -> None:
    """Call each action on the module of its name: now, or when that is imported before `stack` is closed."""
    waiting = {}
    for name, action in actions.items():
        if (module := sys.modules.get(name)) is not None:
            action(module)
        else:
            waiting[name] = action
    if waiting:
        finder = _Finder(waiting)
        sys.meta_path.insert(0, finder)
        stack.callback(finder.leave)


class _Finder:
    def __init__(self, waiting: dict[str, Action]) -> None:
        self.waiting = waiting

    def leave(self) -> None:
        self.waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            if find and finder is not self and (spec := find(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader, self.waiting)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, waiting: dict[str, Action]) -> None:
        self.loader, self.waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader  # the module keeps no sign of this detour
        self.loader.exec_module(module)
        if action := self.waiting.pop(module.__name__, None):
            action(module)
