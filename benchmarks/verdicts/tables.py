"""The outcomes as Markdown tables."""

from collections import Counter

from benchmarks.verdicts.judge import METHODS, OTHER, PORT, WARNED
from benchmarks.verdicts.pairs import KINDS

_ANSWERS = ("rounding", "bug", "undetermined", OTHER)
_TRUTHS = {"rounding": "harmless", "bug": "bug"}


def by_method(outcomes):
    columns = [(truth, answer) for truth in _TRUTHS for answer in _ANSWERS] + [("bug", WARNED)]
    rows = []
    for index, method in enumerate(METHODS):
        counts = Counter((outcome.truth, outcome.answers[index]) for outcome in outcomes)
        rows.append([method, *(counts[column] for column in columns)])
    return _table(["method", *_titles(columns)], rows)


def by_kind(outcomes, method):
    columns = [("rounding", score) for score in ("right", "undetermined", "wrong")]
    columns += [("bug", score) for score in ("right", "misplaced", "undetermined", "wrong", WARNED)]
    rows = []
    for kind in (*KINDS, PORT):
        own = [outcome for outcome in outcomes if outcome.kind == kind]
        if own:
            counts = Counter((outcome.truth, outcome.ours[method].score) for outcome in own)
            seconds = sum(outcome.seconds for outcome in own) / len(own)
            rows.append([kind, len(own), *(counts[column] for column in columns), f"{seconds:.2f}"])
    return _table([method, "pairs", *_titles(columns), "CPU seconds a pair"], rows)


def verdicts(outcomes, method):
    counts = Counter((outcome.truth, outcome.ours[method].verdict) for outcome in outcomes)
    parts = [f"{_TRUTHS[truth]} as {verdict} {n}" for (truth, verdict), n in sorted(counts.items())]
    return f"Verdicts of {method}: {', '.join(parts)}"


def _titles(columns):
    return [f"{_TRUTHS[truth]}: {title}" for truth, title in columns]


def _table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
