"""The demo's answers in a few lines each. Every word of an answer is taken from its comparison."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from precaudit.api.compare import Comparison
from precaudit.experiments.questions.examples import TELLING, Cases
from precaudit.records.comparison import EQUIVALENT
from precaudit.report import comparison_wording, screen, text

OPENING = "Rounding or a bug? Each answer compares a plain run (a) with another (b), live."
CLOSING = "Next: `precaudit demo 3` gives one answer in full, and `--all` gives every one."


def render_answers(ask: Callable[[str], Cases], device: str) -> Iterator[RenderableType]:
    cases = list(ask(device))
    for case, comparison, central in cases:
        verdict, _, reason = comparison.summary.partition(": ")
        answer, style = Text(), screen.bold(comparison_wording.tone(comparison))
        if len(cases) > 1:
            answer.append(f"[{case}] ", "cyan")
        if not central:
            answer.append(f"{verdict}.", style)
        elif comparison.verdict in EQUIVALENT:
            answer.append(f"{verdict}.", style)
            answer.append(f" {_evidence(comparison, TELLING.get(ask, ())) or reason}")
        else:
            answer.append(f"{verdict}:", style)
            answer.append(f" {reason}{_origin(comparison)}")
        yield Padding(answer, (0, 0, 0, 3), expand=False)


def _evidence(comparison: Comparison, words: tuple[str, ...]) -> str:
    return " ".join(said for said in comparison.evidence if any(word in said for word in words))


def _origin(comparison: Comparison) -> str:
    if not (comparison.origin and comparison.difference):
        return ""
    origin = comparison.origin
    return f" At {text.op_name(origin.op)}, {text.line(origin)}: {comparison.difference}."
