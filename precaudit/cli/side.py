"""One side of `precaudit diff`, as it was typed: variables, an interpreter, and what `run` is given."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from precaudit._version import __version__
from precaudit.cli import arguments
from precaudit.errors import UsageError
from precaudit.experiments.script import commands

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OPTION = re.compile(r"--[a-z][a-z_-]*\d{0,2}(?==|$)|-[a-zA-Z]$")
_INTERPRETER_FLAGS = ("-u", "-B", "-O", "-OO")
_LIST_PACKAGES = """
import json
from importlib import metadata, util
found = {(d.metadata["Name"] or "").lower(): d.version for d in reversed(list(metadata.distributions()))}
found["precaudit"] = util.find_spec("precaudit") and getattr(__import__("precaudit"), "__version__", None)
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Side:
    label: str
    variables: dict[str, str]
    python: list[str]
    """The interpreter, with its flags."""
    words: list[str]
    title: str
    """The script, and the names of its options and variables. Their values may be secrets."""

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONHASHSEED": "0", **os.environ, **self.variables}

    @property
    def is_this_environment(self) -> bool:
        return self.python[0] == sys.executable and not self.variables

    @cached_property
    def packages(self) -> dict[str, str]:
        """The version of each. It raises unless precaudit can run there."""
        python = self.python[0]
        try:
            command = [python, "-c", _LIST_PACKAGES]
            listing = subprocess.run(command, env=self.environment, capture_output=True, check=True).stdout
            found: dict[str, str] = json.loads(listing.splitlines()[-1])
        except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
            raise UsageError(f"{self.label}'s interpreter {python} does not run as Python 3") from error
        if found["precaudit"] != __version__:
            has = f"precaudit {found['precaudit']}" if found["precaudit"] else "no precaudit"
            raise UsageError(
                f"{self.label}'s interpreter has {has}, and needs {__version__}. Install it there from where "
                f"this one came, as in: {shlex.quote(python)} -m pip install PATH_OR_GIT_URL"
            )
        return found


def parse(label: str, typed: str, shared: list[str]) -> Side:
    """It finds every mistake before the first script runs for hours. `shared` precedes its words."""
    try:
        words = shlex.split(typed)
    except ValueError as error:
        raise UsageError(f"cannot split {label} into words: {str(error).lower()}") from error
    variables = {}
    if words[:1] == ["env"]:
        del words[0]
    while words and (assignment := _VARIABLE.fullmatch(words[0])) and not os.path.exists(words[0]):
        variables[assignment[1]] = os.path.expanduser(assignment[2])
        del words[0]
    python = _take_interpreter(label, words, variables)
    if not words:
        raise UsageError(f"{label} is empty; give a script and its arguments as one argument, in quotes")
    parsed = arguments.parse([*shared, "--output=unused", *words])
    if not parsed.module:
        _check_target(label, parsed.target, parsed.ranks)
        python = python or _interpreter_of(parsed.target)
    title = " ".join([*(f"{name}=..." for name in variables), *_without_values(words, parsed.target)])
    side = Side(label, variables, python or [sys.executable], words, title)
    if not side.is_this_environment:
        side.packages  # noqa: B018  (it raises)
    return side


def differing_packages(a: Side, b: Side) -> list[tuple[str, str, str]]:
    if (a.python[0], a.variables) == (b.python[0], b.variables):
        return []
    names = sorted(a.packages.keys() | b.packages.keys())
    versions = [(name, a.packages.get(name, "none"), b.packages.get(name, "none")) for name in names]
    return [(name, ours, theirs) for name, ours, theirs in versions if ours != theirs]


def _take_interpreter(label: str, words: list[str], variables: dict[str, str]) -> list[str] | None:
    if not words or not commands.PYTHON.fullmatch(Path(words[0]).name):
        return None
    typed, flags = words.pop(0), []
    while words and words[0] in _INTERPRETER_FLAGS:
        flags.append(words.pop(0))
    if typed in ("python", "python3") and "PATH" not in variables:  # precaudit's own need not be on the path
        return [sys.executable, *flags]
    found = shutil.which(os.path.expanduser(typed), path=variables.get("PATH"))
    if found is None:
        raise UsageError(f"{label} names the interpreter {typed!r}, which does not exist")
    return [os.path.abspath(found), *flags]  # not resolved: a virtual environment's is a link to another


def _interpreter_of(target: str) -> list[str] | None:
    """An installed program, such as `old/bin/torchrun`, names its environment in its first line."""
    if target.endswith(".py") or not os.path.isfile(target) or not os.access(target, os.X_OK | os.R_OK):
        return None
    with open(target, "rb") as file:
        first = os.fsdecode(file.readline(4096)).strip()
    python = first.removeprefix("#!")
    is_python = first.startswith("#!/") and commands.PYTHON.fullmatch(os.path.basename(python))
    return [python] if is_python else None


def _check_target(label: str, target: str, ranks: int | None) -> None:
    if commands.PYTHON.fullmatch(os.path.basename(target)):
        raise UsageError(f'put the interpreter of {label} first, as in "{target} --ranks 2 train.py"')
    if (assignment := _VARIABLE.fullmatch(target)) and not os.path.exists(target):
        raise UsageError(
            f'put the variables of {label} first, as in "{assignment[1]}=... --start 4 train.py"'
        )
    program = commands.find(target)
    if program and ranks:
        raise UsageError(commands.own_ranks(target))
    if not program and not os.path.exists(target):
        raise UsageError(
            f"{label} names the script {target!r}, which does not exist. "
            "A path with spaces needs quotes of its own, as in \"'my train.py' --bf16\""
        )


def _without_values(words: list[str], target: str) -> list[str]:
    shown, named = [], False
    for word in words:
        if word == target and not named:
            shown.append(os.path.basename(word))
            named = True
        elif option := _OPTION.match(word):
            shown.append(word if option[0] == word else f"{option[0]}=...")
        elif shown[-1:] != ["..."]:
            shown.append("...")
    return shown
