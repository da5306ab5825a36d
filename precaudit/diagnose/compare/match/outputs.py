"""Comparing what the models returned in one step, and what was watched."""

from dataclasses import replace

from precaudit.diagnose.compare.match import fits, gaps, names, padding, positions
from precaudit.diagnose.compare.match.alignment import Match
from precaudit.diagnose.compare.match.combining import Values, Way
from precaudit.diagnose.compare.match.gaps import Relation, Vector
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.values import Kind, Observation


class Outputs:
    def __init__(self, a: Run, b: Run, found: StepResults) -> None:
        self.runs, self.found, self.alignment = (a, b), found, found.alignment

    def compare_returned(self) -> None:
        alignment = self.alignment
        for match in (*alignment.matches, *alignment.by_token, *alignment.by_piece):
            paired: tuple[set[str], set[str]] = set(), set()
            for name, ours, theirs in match.observations(Kind.OUTPUT):
                paired[0].add(ours[0].name)
                paired[1].add(theirs[0].name)
                self._returned(match, Values(Kind.OUTPUT, name, self.found, self.runs, ours, theirs))
            self._note_lone_outputs(match, paired)
        self._note_other_calls()

    def _returned(self, match: Match, values: Values) -> None:
        ours, theirs = values.ours, values.theirs
        if result := _as_the_arguments_lie(match, values):
            self.found.results.append(_without_padding(replace(result, match=match)))
            return
        if match.at and _returns_other_positions(match, values):
            return
        why = "it has no rows to match" if match.by_rows else "its shapes differ"
        way = None
        if match.by_rows or match.at or match.in_pieces:
            way = _agreeing(values)
        if way is None and match.in_pieces:
            way, why = self._nearest(values)
        if way is not None:
            self.found.results += [replace(result, match=match) for result in way]
        elif match.in_pieces and self._is_logged_loss(values):
            self.found.skipped.append(f"the model's {values.name}: {why}")
        else:
            self._leave(f"the model's {values.name}", why, ours, theirs)

    def _note_lone_outputs(self, match: Match, paired: tuple[set[str], set[str]]) -> None:
        ours, theirs = (
            [found[0] for found in match.first(Kind.OUTPUT, index).values() if found[0].name not in done]
            for index, done in enumerate(paired)
        )
        self.found.skipped += [f"the model's {s.name}: only one run returns it" for s in (*ours, *theirs)]
        if not ours or not theirs:
            return
        if not paired[0]:
            self.found.uncompared.append(("the model's outputs, which are of other shapes", ours, theirs))
        elif match.in_pieces or any(gaps.comparable(x.value, y.value) for x in ours for y in theirs):
            said = f"the model's {ours[0].name} and {theirs[0].name}, which may be one output renamed"
            self.found.uncompared.append((said, ours, theirs))

    def _note_other_calls(self) -> None:
        alignment, outputs = self.alignment, []
        idle = {part for match in alignment.by_token for part in (*match.a, *match.b)}
        idle -= {part for r in self.found.results if r.match for part in (*r.match.a, *r.match.b)}
        for index, run in enumerate(self.runs):
            parts = {
                *alignment.left[index],
                *alignment.partly[index],
                *idle.intersection(alignment.parts[index]),
            }
            in_order = sorted(parts, key=lambda part: (part.call, part.rank))
            outputs.append([found[0] for part in in_order for found in part.seen[Kind.OUTPUT].values()])
            if outputs[-1]:
                said = f"model outputs of run {run.label} whose rows have no match in the other run"
                self.found.skipped.append(said)
        if all(outputs):
            said = f"the outputs from call {outputs[1][0].call} of run b on, for which a has other inputs"
            self.found.uncompared.append((said, outputs[0], outputs[1]))

    def compare_watched(self) -> None:
        step = self.found.step
        ours, theirs = (run.seen(Kind.WATCHED, step) for run in self.runs)
        renamed = {old: new for new, old in names.paired(ours, theirs)}
        theirs = {renamed.get(name, name): seen for name, seen in theirs.items()}
        summarised = any(run.summarised(step) for run in self.runs)
        for name in {**ours, **theirs}:
            x, y = ours.get(name), theirs.get(name)
            if not x or not y:
                self.found.skipped.append(f"the watched {name}: only run {'ab'[not x]} has it in that step")
            elif summarised and any(run.ranks > 1 for run in self.runs):
                self.found.skipped.append(f"the watched {name}: its step is summarised")
            else:
                self._watched(Values(Kind.WATCHED, name, self.found, self.runs, x, y), summarised)

    def _watched(self, values: Values, summarised: bool) -> None:
        way, why = _agreeing(values), ""
        if way is None:
            way, why = self._nearest(values)
        if way is None:
            self._leave(f"the watched {values.name}", why, values.ours, values.theirs)
        elif _agrees(way) or (way[0].combined in (None, "concatenation") and not summarised):
            self.found.results += way
        elif self.found.of_kind(Kind.GRADIENT):
            said = f"the watched {values.name}: neither the mean nor the sum of its parts fits"
            self.found.skipped.append(said)
        else:
            self.found.results += [replace(result, guessed=True) for result in way]

    def _nearest(self, values: Values) -> tuple[Way | None, str]:
        """For values that agree in no way: the way in which they differ least, or why none counts."""
        arguments = (argument.relation for argument in self.alignment.arguments)
        shuffled = Relation.REARRANGED in arguments
        for fit in fits.fits(*values.pieces, fits.by_size):
            in_pieces = fit.sharded or shuffled
            if fit.clean and in_pieces and fit.agrees(fits.in_any_order):
                return None, "its pieces have the right norms, in an order that was not found"
        ways = [way for way in values.ways() if self._counts(values, way[0])]
        if ways:
            return min(ways, key=_distance), ""
        ours, theirs = (
            f"{len(side)} of shape {side[0].value.shape}" for side in (values.ours, values.theirs)
        )
        return None, f"its pieces fit together in none of the ways that were tried: {ours} against {theirs}"

    def _counts(self, values: Values, result: Result) -> bool:
        """Whether a gap in this way is a difference, and not a sign of a placement that was not tried."""
        fit = result.fit
        if fit is None or fit.clean:
            return True
        if not self.alignment.by_piece:  # whole models: each rank and call has a part of the batch
            return not (fit.a.stray or fit.b.stray) or len(fit.a.wholes) == len(fit.b.wholes)
        if fit.summed or values.kind is Kind.WATCHED:
            return False
        for placed, dividing in zip(fit, values.dividing, strict=True):
            pieces = placed.pieces
            statistic = not dividing.union([pieces.calls]).isdisjoint(placed.stray)
            if statistic or (placed.stray and pieces.run.goes_into_sum(pieces.refs)):
                return False
        # A result may be meant for one rank alone.
        measured = (fits.in_order(x, y) for x, y in fit.pairs)
        return not any(found and found.gap.agrees for found in measured)

    def _is_logged_loss(self, values: Values) -> bool:
        """Its parts may be weighted in any way, and the gradients stand for it."""
        trained = all(run.seen(Kind.GRADIENT, self.found.step) for run in self.runs)
        return trained and values.ours[0].value.numel == 1

    def _leave(self, what: str, why: str, ours: list[Observation], theirs: list[Observation]) -> None:
        self.found.skipped.append(f"{what}: {why}")
        self.found.uncompared.append((f"{what}, as {why}", ours, theirs))


def _as_the_arguments_lie(match: Match, values: Values) -> Result | None:
    """Where the calls were lined up by their rows or tokens, those say where each output belongs."""
    ours, theirs = values.ours, values.theirs
    if match.at:
        pair = positions.of_outputs((ours, theirs), match.at)
        return pair and values.result(ours, theirs, pair, "positions with the same context")
    if match.by_rows:
        return values.in_row_order(match)
    x, y = ours[0].value, theirs[0].value
    if not match.in_pieces and (gaps.comparable(x, y) or names.same_content(x, y)):
        return values.result(ours, theirs, (Vector.of(x), Vector.of(y)))
    return None


def _returns_other_positions(match: Match, values: Values) -> bool:
    """One of the calls returns only its last position, which another call has too."""
    assert match.at is not None
    x, y = values.ours[0], values.theirs[0]
    sketched = positions.returned(x, match.at[0].length) and positions.returned(y, match.at[1].length)
    return bool(sketched) and x.value.shape[-1:] == y.value.shape[-1:]


def _agrees(way: Way) -> bool:
    return all(result.gap.agrees for result in way)


def _agreeing(values: Values) -> Way | None:
    return next(filter(_agrees, values.ways()), None)


def _distance(way: Way) -> tuple[bool, float]:
    stray = way[0].fit is not None and bool(way[0].fit.a.stray or way[0].fit.b.stray)
    return stray, max(result.gap.relative(result.gap.shadow or 0.0) for result in way)


def _without_padding(result: Result) -> Result:
    """An output at its tokens alone, if it disagrees nowhere else."""
    match = result.match
    if result.gap.agrees or match is None or match.at or not (at := padding.unpadded(match)):
        return result
    if result.a[0].value.shape[1:2] != (at[0].length,) or len(result.a[0].value.shape) != 3:
        return result
    pair = positions.of_outputs((result.a, result.b), at)
    if pair is None or not (gap := gaps.between(*pair)).agrees:
        return result
    return replace(result, gap=replace(gap, identical=False), vectors=pair, whole=result)
