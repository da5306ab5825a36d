"""`assert_accurate` and `assert_equivalent`: assertions about traces."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from precaudit.api.compare import Comparison, Side, compare, records_of
from precaudit.api.trace import Trace
from precaudit.diagnose import accuracy
from precaudit.diagnose.findings import findings
from precaudit.diagnose.findings.kernels import doubts
from precaudit.errors import UsageError
from precaudit.records.comparison import EQUIVALENT, ValueGap, Verdict
from precaudit.records.findings import Severity
from precaudit.records.ops import OpRecord, Site
from precaudit.records.trace import TraceRecord
from precaudit.records.values import WHOLE
from precaudit.report.text import count, safe

_SHOWN = 5


def assert_accurate(
    run: Side,
    budgets: Mapping[str, float] | None = None,
    *,
    error: Literal["own", "total"] = "own",
    ignore: str | Iterable[str] = (),
    allow_unaudited: bool = False,
) -> None:
    """Assert that every op of a trace is as accurate as rounding allows.

    Each measured element must be within its op's worst-case bound, and the trace must have no error finding
    and no `inaccurate_op`, `miscompiled` or `hidden_precision` warning. A kernel that a comparison would
    doubt fails too.
    `budgets` adds limits on the relative `error` of the ops that its keys
    select: "own" is what an op adds, "total" its distance from the fp64 shadow. A key is an op ("aten.addmm"
    or "addmm") or a module with all inside it, and may hold `*`. Ops that `ignore` selects are exempt.
    Whatever the trace could not check fails too, unless `allow_unaudited`.

    A correct bf16 run passes, until a budget asks for more than bf16 can give:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> with precaudit.trace(model, quiet=True) as run, precaudit.precision("bf16"):
    ...     y = model(x)
    >>> precaudit.testing.assert_accurate(run)
    >>> precaudit.testing.assert_accurate(run, {"addmm": 1e-6})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
        ...
    AssertionError: assert_accurate found 1 problem:
      aten.addmm ... allowed 1e-06, the budget 'addmm'
    """
    __tracebackhide__ = True
    budgets, ignored = _budgets(budgets), _strings(ignore, "ignore")
    if error not in ("own", "total"):
        raise UsageError(f'error must be "own" or "total", not {error!r}')
    traces = records_of(run)
    if budgets and error == "total" and any(trace.own_only for trace in traces):
        raise UsageError("a trace with own_only=True has no total errors to hold to a budget")
    problems: dict[object, str] = {}
    used: set[str | None] = set()
    for trace in traces:
        for key, problem in _problems(trace, budgets, error, ignored, allow_unaudited, used):
            problems.setdefault(key, problem)
    for key in budgets:
        if key not in used:
            problems[key] = f"the budget {key!r} checked nothing: it selects no op or module of this trace"
    if not used and not problems:
        why = (
            "no op has a derived bound or a budget" if any(t.ops for t in traces) else "the trace holds no op"
        )
        raise AssertionError(f"assert_accurate checked nothing: {why}")
    if problems:
        lines = [f"  {safe(problem)}" for problem in problems.values()]
        more = [f"  and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        raise AssertionError(
            "\n".join([f"assert_accurate found {count(len(lines), 'problem')}:", *lines[:_SHOWN], *more])
        )


def _strings(given: object, name: str) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} takes a string or a list of strings, not {given!r}")
    return list(map(str, items))


def _budgets(given: object) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(
            f"budgets maps ops or modules to relative errors, as in {{'encoder': 1e-3}}, not {given!r}"
        )
    for key, limit in given.items():
        if (
            not isinstance(key, str)
            or not isinstance(limit, numbers.Real)
            or not 0 <= float(limit) < math.inf
        ):
            raise UsageError(f"a budget is a name and a finite number, 0 or more, not {key!r}: {limit!r}")
    return dict(given)


def _selects(key: str, site: Site) -> bool:
    pattern = key.replace("[", "[[]")
    names = site.op, site.op.partition(".")[2], site.module
    return not key or fnmatchcase(site.module, f"{pattern}.*") or any(fnmatchcase(n, pattern) for n in names)


def _where(op: OpRecord) -> str:
    return f"{op.site}" + (f", rank {op.site.rank}" if op.site.rank else "")


def _problems(
    trace: TraceRecord,
    budgets: dict[str, float],
    error: str,
    ignored: list[str],
    allow_unaudited: bool,
    used: set[str | None],
) -> Iterator[tuple[object, str]]:
    """Each with a key that its repeats share. `used` gains the budgets that checked an op, and None
    if a bound did."""

    def counts(site: Site) -> bool:
        return not any(_selects(key, site) for key in ignored)

    serious = [finding for finding in findings(trace) if finding.severity is not Severity.NOTE]
    for finding in serious:
        if (
            finding.severity is Severity.ERROR or finding.kind in ("miscompiled", "hidden_precision")
        ) and counts(finding.site):
            yield finding.site.place, str(finding)
    ops = [op for op in trace.ops if counts(op.site)]
    for op in ops:
        if op.source_format or op.inside:  # a twin or a reference has stood in for a bound
            used.add(None)
        # The findings judge NaN and infinity, of which a GradScaler expects some.
        if op.bound and not op.nonfinite:
            used.add(None)
            if not op.bound.worst_case <= 1:
                measured = op.bound.worst_case * op.bound.allowed
                at = f"at index {op.bound.index} " if op.bound.index else ""
                yield (
                    op.site.place,
                    f"{_where(op)}: {at}the error is {measured:.3g}; allowed "
                    f"{op.bound.allowed:.3g}, the worst case of {count(op.bound.terms, 'rounding')}",
                )
    by_node = {op.node: op for op in ops}
    for finding in serious:
        if finding.kind == "inaccurate_op" and (found := by_node.get(finding.node or 0)):
            yield found.site.place, f"{_where(found)}, worst index {found.own.worst_index}: {finding.message}"
    for finding in doubts(trace):
        if counts(finding.site):
            yield finding.site.place, str(finding)
    # Noise around a true zero has no relative error, but in a faulty run it may be more than noise.
    judged = ops if serious or not budgets else [op for op in ops if not accuracy.is_noise(op)]
    for key, limit in budgets.items():
        for op in judged:
            if _selects(key, op.site) and (stats := getattr(op, error)):
                used.add(key)
                if not stats.rel <= limit:
                    at = f", worst index {stats.worst_index}" if stats.worst_index else ""
                    yield (
                        (key, op.site.place),
                        f"{_where(op)}{at}: the {error} error is "
                        f"{stats.rel:.3g}; allowed {limit:g}, the budget {key!r}",
                    )
    for gap in () if allow_unaudited else trace.unaudited:
        if counts(gap.site):
            yield (gap.site.place, gap.reason), f"not checked (allow_unaudited=True accepts that): {gap}"
    if trace.error:
        yield "error", f"the traced block ended early with {trace.error}"


def assert_equivalent(a: Side, b: Side, *, allow: str | Iterable[str] = ()) -> Comparison:
    """Assert that two runs differ by no more than rounding, and return their comparison.

    Each run is what `precaudit.compare` takes. `allow` names further verdicts that pass, such as
    "different_randomness". "undetermined" never does.

    Test that switching to bf16 changes nothing but the rounding. There is no tolerance to choose:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> def traced(mode):
    ...     with precaudit.trace(model, quiet=True) as run, precaudit.precision(mode):
    ...         model(x)
    ...     return run
    >>> print(precaudit.testing.assert_equivalent(traced("fp32"), traced("bf16")).verdict)
    reduced_precision
    """
    __tracebackhide__ = True
    choices = [verdict for verdict in Verdict if verdict is not Verdict.UNDETERMINED]
    allowed = _strings(allow, "allow")
    for name in allowed:
        if name not in choices:
            raise UsageError(f"allow takes some of {', '.join(choices)}; {name!r} can never pass")
    if any(hasattr(side, "shape") for side in (a, b)):
        raise UsageError("assert_equivalent compares two traces; for two tensors or arrays, use assert_ulp")
    sides = records_of(a), records_of(b)
    result = compare(*([Trace(record) for record in side] for side in sides))
    if result.verdict in EQUIVALENT or result.verdict in allowed:
        return result
    lines = [repr(result)]
    if result.origin:
        title = "First suspect" if len(result.suspects) > 1 else "Origin"
        lines.append(safe(f"{title} in full: {result.origin}"))
    if differing := [value for value in result.values if not value.agrees and value.shadow_gap is not None]:
        worst = max(differing, key=lambda value: (-value.step, value.shadow_gap))
        allowance = "" if worst.tolerance is None else f"; allowed {worst.tolerance:.3g}"
        lines.append(
            safe(f"Worst result: {worst.kind} {worst.name}, step {worst.step}{_worst_index(worst, sides)}: ")
            + f"the shadows' gap is {worst.shadow_gap:.3g}{allowance}"
        )
    raise AssertionError("\n".join(lines))


def _worst_index(gap: ValueGap, sides: Iterable[list[TraceRecord]]) -> str:
    """Only a small value is kept element by element."""
    key = gap.kind, gap.name, gap.step
    found = [
        [
            seen.value
            for trace in side
            for seen in trace.observations
            if (seen.kind, seen.name, seen.site.step) == key
        ]
        for side in sides
    ]
    if gap.combined or any(len(values) != 1 for values in found):
        return ""
    (x,), (y,) = found
    if (
        x.shadow is None
        or y.shadow is None
        or x.shape != y.shape
        or x.numel > WHOLE
        or x.sealed
        or y.sealed
        or "complex" in x.dtype + y.dtype
    ):
        return " (kept as a sketch, so without an index)"
    index = np.unravel_index(np.argmax(abs(x.shadow - y.shadow)), x.shape)
    return f", worst index {tuple(map(int, index))}"
