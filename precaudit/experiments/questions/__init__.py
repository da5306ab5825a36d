"""Five questions that PyTorch users keep asking, each answered by running it."""

from collections.abc import Iterable

import torch
from rich.rule import Rule
from rich.text import Text

from precaudit.errors import UsageError
from precaudit.experiments.parallel.ranks import keeping_ranks
from precaudit.experiments.questions import brief
from precaudit.experiments.questions.examples import QUESTIONS
from precaudit.report import comparison_wording
from precaudit.report.comparison import render_comparison
from precaudit.report.terminal import show


def overview(device: str = "cpu") -> None:
    """Print every question with a short answer, on one screen."""
    _check(device)
    show([Text(brief.OPENING)])
    with keeping_ranks():
        for number, ask in enumerate(QUESTIONS, 1):
            show([Text(f"\n{number}. {ask.__doc__}", style="bold cyan")])
            show(brief.render_answers(ask, device))
    show([Text(f"\n{brief.CLOSING}")])


def demo(numbers: Iterable[int] = (), device: str = "cpu") -> None:
    """Print the full answers to the numbered questions, or to all."""
    _check(device)
    numbers = list(numbers) or list(range(1, len(QUESTIONS) + 1))
    if unknown := [number for number in numbers if not 1 <= number <= len(QUESTIONS)]:
        raise UsageError(f"there is no question {unknown[0]}; they are numbered 1 to {len(QUESTIONS)}")
    with keeping_ranks():
        for number in numbers:
            ask = QUESTIONS[number - 1]
            show([Rule(f"Question {number}", align="left"), Text(ask.__doc__ or "", style="bold cyan")])
            for case, comparison, in_full in ask(device):
                show([Text(f"\n> {case}", style="cyan")])
                short = [Text(comparison.summary), Text(comparison_wording.label(comparison), style="dim")]
                show(render_comparison(comparison) if in_full else short)
            show([Text()])


def _check(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch sees no CUDA device; leave out --device to answer on the CPU")
