"""Starting real ranks on this machine, and making sure that none is left behind.

They are fresh interpreters and not `multiprocessing` children, which would import the caller's script again.
"""

import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from precaudit.api.compare import load
from precaudit.api.trace import Trace
from precaudit.capture.distributed.channel import ranks_named
from precaudit.errors import RankError, UsageError
from precaudit.experiments import processes

_GRACE = 15
"""Seconds beyond the timeout in which a waiting rank's own error, which says more, can still arrive."""
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of functions sent by value, which sites need and cloudpickle may blank.

    A GPU tensor goes to each rank's own GPU, also one that `loss_fn` closes over. Loaded as it is, it would
    put every rank's copy, and a CUDA context for each, on the caller's.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        # `torch.backends.cudnn` is a module of a class that cloudpickle refuses.
        if isinstance(obj, ModuleType) and obj.__name__.startswith("torch.backends"):
            return import_module, (obj.__name__,)
        if type(obj) is Tensor and obj.is_cuda:
            return _on_own_gpu, (obj.detach().cpu(), obj.device, obj.requires_grad, vars(obj))
        return super().reducer_override(obj)


def own_gpu(callers: torch.device) -> torch.device:
    """This rank's GPU. If there are too few, all ranks share the caller's."""
    enough = torch.cuda.device_count() >= dist.get_world_size()
    return torch.device("cuda", dist.get_rank()) if enough else callers


def _on_own_gpu(
    values: Tensor, callers: torch.device, requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    tensor = values.to(own_gpu(callers)).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


class Ranks:
    def __init__(self, stack: ExitStack, size: int, backend: str, timeout: float) -> None:
        self.timeout = timeout
        self._folder = Path(tempfile.mkdtemp(prefix="precaudit-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._jobs = 0
        stack.enter_context(processes.cleaning_up_before_death(self._stop))
        stack.callback(self._stop)
        for rank in range(size):
            arguments = map(str, (self._folder, rank, size, backend, timeout))
            with open(self._folder / f"log{rank}", "wb") as log:
                command = [sys.executable, "-m", f"{__package__}.worker", *arguments]
                process = subprocess.Popen(
                    command, 0, env=_environment(size), stdin=subprocess.PIPE, stdout=log, stderr=log
                )
            self._processes.append(process)

    def run(self, job: Callable[[], Trace]) -> list[Trace]:
        """Call `job` on every rank."""
        self._jobs += 1
        path = self._folder / f"job{self._jobs}"
        try:
            with path.open("wb") as file:
                _Pickler(file).dump(job)
        except Exception as error:
            raise UsageError(
                f"the model, batch, loss_fn or optimizer cannot be sent to the ranks: {error}"
            ) from error
        for process in self._processes:
            assert process.stdin is not None
            try:
                process.stdin.write(os.fsencode(path) + b"\n")
            except OSError:  # it has died, which the loop below reports
                break
        results = [Path(f"{path}.{rank}") for rank in range(len(self._processes))]
        deadline = time.monotonic() + self.timeout + _GRACE
        while late := [rank for rank, result in enumerate(results) if not result.exists()]:
            if any(process.poll() is not None for process in self._processes):
                raise RankError(self._failure())
            if time.monotonic() > deadline:
                raise RankError(
                    f"{ranks_named(late)} did not finish within {self.timeout:g} s; pass a larger "
                    "timeout= if that is expected"
                )
            time.sleep(0.02)
        return [load(result) for result in results]

    def _failure(self) -> str:
        """The first rank to fail. The others then fail too, for having lost it."""
        time.sleep(0.3)
        codes = [process.poll() for process in self._processes]
        errors = {
            rank: path for rank in range(len(codes)) if (path := self._folder / f"error{rank}").exists()
        }
        for rank, code in enumerate(codes):
            if code is not None and rank not in errors:
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}"
                )
                log = (self._folder / f"log{rank}").read_text(errors="replace").strip()[-2000:]
                return f"rank {rank} {how}" + (f". Its last output:\n{log}" if log else "")
        rank = min(errors, key=lambda rank: errors[rank].stat().st_mtime_ns)
        text = errors[rank].read_text().rstrip()
        stuck = [other for other, code in enumerate(codes) if code is None and other not in errors]
        if stuck and ("timed out" in text.lower() or "timeout" in text.lower().splitlines()[-1]):
            return (
                f"{ranks_named(stuck)} did not reach a collective within {self.timeout:g} s. Rank {rank} "
                f"waited for it:\n{text}"
            )
        return f"rank {rank} raised {text.splitlines()[-1]}\n\n{text}"

    def _stop(self) -> None:
        running = [process for process in self._processes if process.poll() is None]
        processes.end([member for process in running for member in processes.family(process.pid)], grace=0)
        for process in self._processes:
            assert process.stdin is not None
            process.stdin.close()
            process.poll()
        shutil.rmtree(self._folder, ignore_errors=True)


def _environment(size: int) -> dict[str, str]:
    environment = {
        k: v
        for k, v in os.environ.items()
        if k not in _LAUNCHER_VARIABLES and not k.startswith("TORCHELASTIC")
    }
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // size))
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        environment["GLOO_SOCKET_IFNAME"] = loopback
    return environment


_kept: ContextVar[tuple[ExitStack, dict[tuple[int, str, float], Ranks]] | None] = ContextVar(
    "kept", default=None
)


@contextmanager
def keeping_ranks() -> Iterator[None]:
    """Within this block, checks reuse their ranks, which saves importing torch in each again."""
    with ExitStack() as stack:
        token = _kept.set((stack, {}))
        stack.callback(_kept.reset, token)
        yield


@contextmanager
def started(size: int, backend: str, timeout: float) -> Iterator[Ranks]:
    with ExitStack() as own:
        stack, running = _kept.get() or (own, {})
        key = size, backend, timeout
        ranks = running.pop(key, None) or Ranks(stack, *key)
        yield ranks
        running[key] = ranks  # not after a failure
