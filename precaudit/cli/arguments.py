"""The command line's grammar and help."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from precaudit._version import __version__
from precaudit.records.reproducer import requests

MODES = ("fp32", "tf32", "fp16", "bf16")
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")

_STATUSES = """\
exit status:
  0  clean, or no more than rounding
  1  a real difference, or an error finding
  2  bad usage or a bad file
  3  undetermined, or nothing was checked"""
_EXAMPLE = """\
examples:
  precaudit diff --steps 2 "train.py" "train.py --bf16"

  precaudit run -o a.precaudit --steps 2 train.py
  precaudit run -o b.precaudit --steps 2 train.py --fused
  precaudit compare a.precaudit b.precaudit -o report.html"""
_RUN = """\
Run a script unchanged, and trace it from its first model call. If it fails or
is interrupted, the trace so far is saved. The exit status is the script's."""
_DIFF = """\
Run two scripts unchanged, with the same seeds, and tell whether they differ by
rounding or by a bug. Each is one argument, split into words without a shell.
It may begin with -m MODULE, with a launcher such as torchrun, or with options
of `run` that are for it alone, as in "--ranks 2 train.py". Variables and another
interpreter come first: "FLAG=1 new/bin/python train.py".

Without B, the script makes both runs itself: say, one in its own process and
one on the ranks of torch.multiprocessing.spawn."""
_TORCHRUN = """\
Ranks are followed, whether the script starts them or a launcher does. OUT then
becomes a folder with one file for each rank:
  precaudit run -o OUT --ranks 2 train.py
  precaudit run -o OUT accelerate launch train.py
  torchrun --nproc-per-node 2 -m precaudit run -o OUT train.py"""


def _positive(written: str) -> int:
    if not written.isdecimal() or int(written) < 1:
        raise argparse.ArgumentTypeError(f"{written!r} is not a positive whole number")
    return int(written)


def _add_tracing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", metavar="N", type=_positive, help="end the script after N traced optimizer steps")
    add(
        "--start",
        metavar="STEP",
        type=int,
        help="trace from this step on; the earlier ones run at full speed",
    )
    add(
        "--every",
        metavar="N",
        type=_positive,
        help="trace --steps steps (default 1) every N steps, to the end",
    )
    add("--precision", choices=MODES, help="run each model call and backward pass in this mode")
    add("--from-launch", action="store_true", help="trace from `import torch`: for a script without a model")
    add("--exhaustive", action="store_true", help="measure every element of large ops, not a sample")
    add("--own-only", action="store_true", help="keep no shadow: for a model too large for one")
    add(
        "--steer",
        action="store_true",
        help="let the fp64 shadow make the run's choices; this changes its bits",
    )
    keeping = 'keep the inputs of the ops at a line such as "train.py:26", for a reproducer'
    add("--keep-inputs", metavar="LINE", action="append", default=[], help=keeping)
    budget = "save up to so many megabytes of a faulty kernel's real inputs in the trace, for a reproducer"
    add("--keep-mb", metavar="MB", type=float, default=requests.DEFAULT_MB, help=budget)
    add("--ranks", metavar="N", type=_positive, help="start the script on N ranks, as torchrun does")
    waiting = "how long a rank waits for the others (default 120); also lets a hung job be ended"
    add("--timeout", metavar="SECONDS", type=_positive, help=waiting)


def tracing_words(options: argparse.Namespace) -> list[str]:
    """The options of `_add_tracing`, as `run` takes them."""
    words = []
    for name in (
        "steps",
        "start",
        "every",
        "precision",
        "from_launch",
        "exhaustive",
        "own_only",
        "steer",
        "ranks",
        "timeout",
    ):
        if value := getattr(options, name):
            words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return [
        *words,
        f"--keep-mb={options.keep_mb}",
        *(f"--keep-inputs={line}" for line in options.keep_inputs),
    ]


def _parser() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        prog="precaudit",
        description="Two PyTorch runs give different numbers. Is it rounding or a bug, and where?",
        epilog=f"{_EXAMPLE}\n\n{_STATUSES}",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"precaudit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def command(name: str, summary: str, **more: str) -> argparse.ArgumentParser:
        described: dict[str, Any] = {"description": f"{summary.capitalize()}.", **more}
        return commands.add_parser(name, help=summary, **described, **style)

    diff = command("diff", "trace two scripts and compare them", description=_DIFF, epilog=_STATUSES)
    diff.add_argument("a", metavar="A", help='a script and its arguments, as in "train.py --lr 0.1"')
    diff.add_argument("b", metavar="B", nargs="?", help="the same of the other run")
    _add_tracing(diff)
    diff.add_argument("--keep", metavar="FOLDER", help="keep the traces, as a.precaudit and b.precaudit")
    diff.add_argument("-q", "--quiet", action="store_true", help="hide progress and what the scripts print")

    usage = "%(prog)s -o OUT [options] (SCRIPT | -m MODULE | LAUNCHER) [ARGS ...]"
    run = command("run", "trace an unmodified script", description=_RUN, epilog=_TORCHRUN, usage=usage)
    # torchrun refuses an option that abbreviates two of its own, such as --start, wherever it stands.
    add = run.add_argument
    add("-o", "--output", metavar="OUT", required=True, help="the trace file to write")
    _add_tracing(run)
    add("--guard", action="store_true", help="trace nothing, but replay a step that is not finite")
    add("-q", "--quiet", action="store_true", help="print no report")
    # How `diff` drives a run.
    for flag in ("--for-diff", "--unquantised", "--tables", "--every-run"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for option in ("--save-start", "--originals", "--scratch"):
        add(option, help=argparse.SUPPRESS)
    add(
        "-m",
        dest="module",
        metavar="MODULE",
        nargs=argparse.REMAINDER,
        help="run a module, as `python -m` does",
    )
    add(
        "script",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="the script; all that follows is passed to it",
    )

    report = command("report", "show what a trace found", epilog=_STATUSES)
    report.add_argument("trace", metavar="TRACE", help="a trace file, or a folder with one for each rank")
    compare = command("compare", "tell whether two runs differ by rounding or by a bug", epilog=_STATUSES)
    compare.add_argument("a", metavar="A", help="a trace file, or a folder with one for each rank")
    compare.add_argument("b", metavar="B", help="the same of the other run")
    for reader in (report, compare, diff):
        reader.add_argument("-o", "--output", metavar="FILE", help="also write a report: .html, .md or .json")
        alone = "also write a script that repeats the faulty op with torch alone"
        reader.add_argument("--reproducer", metavar="FILE.py", help=alone)
    demo = command("demo", "answer a few typical questions about small models")
    detail = demo.add_mutually_exclusive_group()
    in_full = "print the full reports of these questions, instead of one screen of answers"
    detail.add_argument("numbers", metavar="N", type=_positive, nargs="*", default=[], help=in_full)
    detail.add_argument("--all", action="store_true", help="print the full reports of every question")
    where = "where to run; with cuda, SyncBatchNorm and, given two GPUs, DataParallel are torch's own"
    demo.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help=where)
    return parser, run


def _is_side(word: str) -> bool:
    return " " in word or not word.startswith("-")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, run = _parser()
    # DeepSpeed's launcher, and torch's older one, put this before the arguments of what they start.
    passed_on = list(argv[:1]) if argv and _LOCAL_RANK.fullmatch(argv[0]) else []
    options, unknown = parser.parse_known_args(argv[len(passed_on) :])
    # argparse takes an optional positional for absent once an option follows the one before it.
    if options.command == "diff" and options.b is None and len(unknown) == 1 and _is_side(unknown[0]):
        options.b = unknown.pop()
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command == "run":
        words = [*(options.module or ()), *options.script]
        if words[:1] == ["--"]:
            del words[0]
        if not words:
            run.error("name a script, or a module with -m")
        if not options.output:
            run.error("-o needs a path")
        options.target, options.arguments = words[0], [*passed_on, *words[1:]]
        options.module = options.module is not None
        options.folder = options.output.endswith(("/", os.sep))
    return options
