"""Telling a run's models apart by their values and their use.

A trace names its models in the order of their first calls, which is no part of the mathematics.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.gaps import Relation, Vector
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind, Observation

Names = dict[str, str]
"""For each model of run b, the prefix that it has in run a."""

_OF_NO_MODEL = Kind.SOURCE, Kind.DRAW, Kind.WATCHED, Kind.LOSS
_LOOSE = re.compile(r"param\d+")
"""The name of a parameter that only an optimizer has."""


class _Likeness(NamedTuple):
    """Of two models with the same tensors' names and shapes. The greater, the more alike."""

    values: int
    """How many tensors start the same, up to rounding."""
    use: bool
    """They get gradients in the same steps."""
    results: int
    """How many of their arguments, outputs and gradients agree."""


def in_names_of(a: Run, b: Run) -> tuple[Run, Names]:
    """Run b with its models called as in run a, and those of its names that changed."""
    names = _paired(a, b)
    changed = {old: new for old, new in names.items() if old != new}
    if not changed:
        return b, {}
    own_lines = _first_models_lines(b)
    traces = [_renamed(trace, names, own_lines) for trace in b.traces.values()]
    return Run(b.label, traces, b.stand_ins), changed


def described(changed: Names) -> Iterator[str]:
    if changed:
        said = (f"b's {old or 'first model'} is a's {new or 'first model'}" for old, new in changed.items())
        yield f"The models were paired by their values and their use, and have a's names: {', '.join(said)}."


def _paired(a: Run, b: Run) -> Names:
    ours, theirs = a.first.models, b.first.models
    if a.own_only or b.own_only or max(len(ours), len(theirs)) < 2:
        return {}
    alike = {}
    for old in theirs:
        for new in ours:
            if _shapes(a, new) == _shapes(b, old):
                alike[old, new] = _likeness(a, new, b, old)
    names: Names = {}
    for old, new in sorted(alike, key=lambda pair: (alike[pair], pair[0] == pair[1]), reverse=True):
        if old not in names and new not in names.values():
            names[old] = new

    # If the values say one thing and the use another, the runs differ either way, and the names stay.
    before = [found for (old, new), found in alike.items() if old == new]
    after = [alike[pair] for pair in names.items()]
    if sum(found.use for found in after) < sum(found.use for found in before):
        return {}
    if sum(found.values for found in after) < sum(found.values for found in before):
        return {}

    # A model without a counterpart keeps its name, unless another has taken that.
    unpaired = [old for old in theirs if old not in names]
    names |= {old: old for old in unpaired if old not in names.values()}
    free = [name for name in dict.fromkeys((*ours, *theirs)) if name not in names.values()]
    return names | dict(zip([old for old in unpaired if old not in names], free, strict=False))


def _shapes(run: Run, model: str) -> dict[str, tuple[int, ...]]:
    return {name: seen[0].value.shape for name, seen in _of_model(run, model, Kind.START, 0).items()}


def _likeness(a: Run, ours: str, b: Run, theirs: str) -> _Likeness:
    x, y = _of_model(a, ours, Kind.START, 0), _of_model(b, theirs, Kind.START, 0)
    relations = (gaps.relation(x[name], y[name]) for name in x)
    values = sum(relation in (Relation.SAME, Relation.ROUNDED, Relation.NEAR) for relation in relations)
    use, results = True, 0
    for step in range(min(len(a.steps), len(b.steps))):
        for kind in (Kind.INPUT, Kind.OUTPUT, Kind.GRADIENT):
            x, y = _of_model(a, ours, kind, step), _of_model(b, theirs, kind, step)
            if kind is Kind.GRADIENT and bool(x) != bool(y):
                use = False
            for name in x.keys() & y.keys():
                results += gaps.between(Vector.of(x[name][0].value), Vector.of(y[name][0].value)).agrees
    return _Likeness(values, use, results)


def _of_model(run: Run, model: str, kind: Kind, step: int) -> dict[str, list[Observation]]:
    """By their names within the model."""
    found = {}
    for name, observations in run.seen(kind, step).items():
        prefix, rest = _split(name, run.first.models)
        if prefix == model and not _LOOSE.fullmatch(name):
            found[rest] = observations
    return found


def _split(name: str, models: tuple[str, ...]) -> tuple[str, str]:
    """The prefix of the model, and the rest."""
    first, _, rest = name.partition(".")
    return (first, rest) if first in models else ("", name)


def _first_models_lines(run: Run) -> set[tuple[str, int]]:
    """The lines of its own `forward`. Their ops have no module, and nor have those outside any model."""
    observed = [seen for trace in run.traces.values() for seen in trace.observations if not seen.site.module]
    given, returned = (run.refs(s for s in observed if s.kind is kind) for kind in (Kind.INPUT, Kind.OUTPUT))
    lines = set()
    for ref in run.ancestors(returned, {*given, *_updates(run)}):
        node = run.node(ref)
        if not node.site.module and node.role is not Role.STATE:
            lines.add((node.site.file, node.site.line))
    return lines


def _updates(run: Run) -> list[tuple[int, int]]:
    observed = (seen for trace in run.traces.values() for seen in trace.observations)
    return run.refs(seen for seen in observed if seen.kind is Kind.PARAMETER)


def _renamed(trace: TraceRecord, names: Names, own_lines: set[tuple[str, int]]) -> TraceRecord:
    def rename(name: str) -> str:
        if _LOOSE.fullmatch(name):
            return name
        prefix, rest = _split(name, trace.models)
        return ".".join(filter(None, (names.get(prefix, prefix), rest)))

    def relocate(site: Site) -> Site:
        if site.module or (site.file, site.line) in own_lines:
            return replace(site, module=rename(site.module))
        return site

    located = trace.with_sites(relocate)
    observations = []
    for before, seen in zip(trace.observations, located.observations, strict=True):
        if seen.kind not in _OF_NO_MODEL and not _LOOSE.fullmatch(seen.name):
            site = replace(seen.site, module=rename(before.site.module))
            seen = replace(seen, name=rename(seen.name), site=site)
        observations.append(seen)
    steps = [
        replace(
            step,
            evaluating=_each(rename, step.evaluating),
            switched=_each(rename, step.switched),
            frozen=_each(rename, step.frozen),
        )
        for step in trace.steps
    ]
    return replace(
        located,
        observations=observations,
        steps=steps,
        rounded=[replace(each, name=each.name and rename(each.name)) for each in located.rounded],
        models=_each(rename, trace.models),
    )


def _each(rename: Callable[[str], str], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(rename, names))
