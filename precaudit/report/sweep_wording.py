"""What a report says about a sweep or an audit, in plain sentences that every output format shares."""

import math

from precaudit.records.sweep import OBSERVED, RowRecord, SweepRecord
from precaudit.report import text


def _failed(row: RowRecord) -> bool:
    return bool(row.failure) or row.error is None


def _digits(rel: float) -> str:
    """The correct decimal digits of a result with this relative error."""
    if rel == 0:
        return "all"
    return str(math.floor(-math.log10(rel))) if rel < 1 else "0"


def headline(sweep: SweepRecord) -> str:
    """What explains an observed result, which modes fail, and how accurate the others are."""
    said = [_observed(row) for row in sweep.rows if row.mode == OBSERVED]
    modes = [row for row in sweep.rows if row.mode != OBSERVED]
    if failed := [row.mode for row in modes if _failed(row)]:
        said.append(f"Something goes wrong in {text.listed(failed)}.")
    working = [row for row in modes if not _failed(row)]
    outputs = [f"{_digits(row.error.rel)} in {row.mode}" for row in working if row.error]
    gradients = [f"{_digits(row.gradient.rel)} in {row.mode}" for row in working if row.gradient]
    if outputs:
        said.append(f"Correct digits of the output: {text.listed(outputs)}.")
    if gradients and gradients == outputs:
        said.append("The gradients have as many.")
    elif gradients:
        said.append(f"Of the gradients: {text.listed(gradients)}.")
    return " ".join(said)


def _observed(row: RowRecord) -> str:
    if not row.effective_format:
        return "Rounding does not explain the observed result."
    if row.failure:
        return f"The observed result has a problem, which a computation in {row.effective_format} reproduces."
    return f"The observed result is within what rounding in {row.effective_format} explains."


def next_step(sweep: SweepRecord) -> str:
    of_model = any(row.modules for row in sweep.rows)
    observed = next((row for row in sweep.rows if row.mode == OBSERVED), None)
    if observed and not observed.effective_format:
        return "Next: check that it came from these inputs. If it did, suspect the kernel that computed it."
    if observed and (observed.failure or observed.notes):
        return f'Next: read the lines below that begin with "{OBSERVED}:".'
    if observed:
        return "Next: nothing to fix, unless you expected another format."
    failed = next((row for row in sweep.rows if _failed(row)), None)
    if failed and failed.modules:
        return f"Next: print(sweep[{failed.mode!r}].trace) shows where that starts."
    if failed:
        return f"Next: avoid {failed.mode} here, or mend the cause that is named below."
    choose = "Next: choose the fastest mode that has the digits you need."
    return (
        f"{choose} If one falls short, precaudit.advise finds what to keep in fp32." if of_model else choose
    )


def legend(sweep: SweepRecord) -> str:
    """What the columns of the table of modes mean."""
    rows = sweep.rows
    said = ["Errors are relative to the same computation in fp64."]
    if any(row.worst_case_rel is not None for row in rows):
        said.append("A bound is the most that rounding can explain.")
    said.append("A ULP is the step between neighbouring numbers of the output's dtype.")
    if any(row.effective_format == "tf32" for row in rows):
        said.append("For tf32 that dtype is fp32.")
    if any(row.split for row in rows):
        said.append("Reduced precision is error from the format, and reduction order from the order of sums.")
    return " ".join(said)
