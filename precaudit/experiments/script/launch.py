"""Running a script in this process as `python` would have. It imports neither torch nor NumPy, so that the
script's own settings, such as `os.environ["OMP_NUM_THREADS"]`, still come before them."""

import atexit
import builtins
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from precaudit.errors import UsageError

_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
"""What `python -m` calls. The public functions take the module away again when it ends."""
_LAUNCHING = ("precaudit", "runpy", "importlib", "_frozen_importlib", "_frozen_importlib_external")


class Enough(SystemExit):
    """Ends the script once it has taken the steps that were asked for."""


def launcher(target: str, arguments: Sequence[str], *, module: bool) -> Callable[[], object]:
    """Check that the script or module exists, and return what runs it."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    if module:
        top = target.partition(".")[0]  # finding more would run the package's code
        if not top or find_spec(top) is None:
            raise UsageError(f"cannot run {target}: there is no such module")
    elif not os.path.exists(target):
        hint = "; leave out `python`" if os.path.basename(target).startswith("python") else ""
        raise UsageError(f"cannot run {target}: there is no such file{hint}")
    elif os.path.isdir(target) and not os.path.isfile(os.path.join(target, "__main__.py")):
        raise UsageError(f"cannot run {target}: it is a folder without a __main__.py")

    def launch() -> None:
        # The script's module stays `__main__` to the end: an exit handler or a thread may pickle its classes.
        sys.argv, main = [target, *arguments], ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.modules["__main__"] = main
        path = os.path.abspath(target)
        if module:
            _run_as_main(target)
        elif pkgutil.get_importer(path) is not None:  # a folder or a zip archive
            sys.path[: 0 if sys.flags.safe_path else 1] = [path]
            _run_as_main("__main__", alter_argv=False)
        else:
            loader = (SourcelessFileLoader if path.endswith(".pyc") else _UncachedLoader)("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            loader.exec_module(main)

    return launch


class _UncachedLoader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        """Python keeps no bytecode of a script."""
        return self.source_to_code(self.get_data(self.path), self.path)


def wait_as_python_does() -> None:
    """Join the script's threads and call its exit handlers, which join its children. Python would, later."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def exit_status(error: BaseException | None) -> int:
    """The status with which Python would have ended, after printing what it would have printed."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        with suppress(OSError, ValueError):
            print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _LAUNCHING:
        frames = frames.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
    try:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    except Exception as failure:  # the script's own hook
        sys.__excepthook__(type(failure), failure, failure.__traceback__)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


class _TorchWatcher:
    """An import hook. If one of precaudit's modules is what imports torch, it waits for that to be whole."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._waiting, self._depth = [callback], 0

    def call_back_if_due(self) -> None:
        if self._waiting and not self._depth and "torch" in sys.modules:
            self._waiting.pop()()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self._waiting or not (name == "torch" or name.startswith("precaudit.")):
            return None
        # Only those after this one, since an earlier watcher would ask this one in turn.
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader, execute = spec.loader, spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                self._depth += 1
                try:
                    execute(module)
                finally:
                    self._depth -= 1
                self.call_back_if_due()

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def once_torch_is_imported(callback: Callable[[], None]) -> Iterator[None]:
    watcher = _TorchWatcher(callback)
    watcher.call_back_if_due()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]


@contextmanager
def before_hard_exit(callback: Callable[[int], int]) -> Iterator[None]:
    """`os._exit` skips every `finally`. The callback receives the status, and returns the one to use."""
    leave, process = os._exit, os.getpid()

    def exit(status: int) -> NoReturn:
        try:
            if os.getpid() == process:
                status = callback(status)
        finally:
            leave(status)

    os._exit = exit
    try:
        yield
    finally:
        os._exit = leave


@contextmanager
def before_exec(callback: Callable[[], object]) -> Iterator[None]:
    """`os.execv` and its kin replace the program without ending it. All of them go through these two."""
    originals, process = (os.execv, os.execve), os.getpid()

    def preceded(replace: Callable[..., Any]) -> Callable[..., Any]:
        def execute(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() == process:
                callback()
            return replace(*args, **kwargs)

        return execute

    os.execv, os.execve = preceded(os.execv), preceded(os.execve)
    try:
        yield
    finally:
        os.execv, os.execve = originals
