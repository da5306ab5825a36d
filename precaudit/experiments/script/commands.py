"""Running a launcher, such as `torchrun` or `accelerate launch`, in place of a script."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from precaudit.errors import UsageError
from precaudit.experiments import processes

PYTHON = re.compile(r"python[\d.]*")
_PASSED_ON = [n for n in signal.Signals if n.name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2")]
_GRACE = 15
"""Seconds for a launcher to end, once the watchdog has given up on its ranks."""


def find(target: str) -> str | None:
    """The program that `target` names, unless it is a Python script, which runs in this process."""
    if PYTHON.fullmatch(os.path.basename(target)):
        return None
    if os.path.exists(target):
        return os.path.abspath(target) if _is_another_language(target) else None
    # This environment's launchers come first, since only its Python is followed.
    beside = shutil.which(target, path=os.path.dirname(sys.executable))
    return beside or shutil.which(target)


def _is_another_language(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.X_OK | os.R_OK) or path.endswith(".py"):
        return False
    with open(path, "rb") as file:
        first = file.readline(256)
    return first.startswith(b"\x7fELF") or (first.startswith(b"#!") and b"python" not in first)


def own_ranks(program: str) -> str:
    return f"--ranks is for a Python script, and {program} is a program; give it the number in its own way"


def on_ranks(ranks: int, target: str, arguments: Sequence[str], *, module: bool) -> list[str]:
    """The command with which torchrun starts a script on this machine alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    if module:
        launcher.append("--module")
    # Without `--`, torchrun would refuse an option of the script's that abbreviates two of its own.
    return [*launcher, "--", target, *arguments]


def run(command: Sequence[str]) -> None:
    """Run it without a shell, and exit as it does. It gets this process's signals, and decides on them."""
    process: subprocess.Popen[bytes] | None = None
    waiting: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if process is None:
            waiting.append(number)
        elif number != signal.SIGINT or not _is_in_the_foreground():
            process.send_signal(number)

    with ExitStack() as handlers:
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the launcher inherits
                handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        try:
            process = subprocess.Popen(command, close_fds=False)  # a launcher may have been handed some
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror or error}") from error
        for early in waiting:
            process.send_signal(early)
        try:
            # A signal that lands on another thread, as one does during the spawn, would not end a `wait`.
            while (status := process.poll()) is None:
                time.sleep(0.05)
        except BaseException:  # the watchdog's
            processes.end(processes.family(process.pid), _GRACE)
            raise
    raise SystemExit(status if status >= 0 else 128 - status)


def _is_in_the_foreground() -> bool:
    """Then the terminal sends Ctrl-C to the launcher too, and a second one would cut its clean-up short."""
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
