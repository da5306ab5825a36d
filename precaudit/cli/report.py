"""`precaudit report`."""

from argparse import Namespace
from typing import Any

from precaudit.api.compare import records_of
from precaudit.api.trace import Trace
from precaudit.cli import reproducer
from precaudit.cli.console import Status, say
from precaudit.diagnose.findings import findings
from precaudit.errors import UsageError
from precaudit.records.findings import Severity
from precaudit.records.reproducer.files import Reproducer
from precaudit.records.trace import TraceRecord
from precaudit.report import files
from precaudit.report.terminal import show
from precaudit.report.trace import render_trace, trace_page
from precaudit.report.trace_wording import verdict


def _gravity(trace: TraceRecord) -> tuple[bool, bool, int]:
    level = max((finding.severity.level for finding in findings(trace)), default=0)
    return level == Severity.ERROR.level, not trace.ops, level


def _first_reproducer(traces: list[TraceRecord]) -> Reproducer:
    """That of the most severe finding that has one."""
    found = [finding for trace in traces for finding in findings(trace)]
    if not found:
        return Reproducer(missing="the trace has no finding")
    return next((finding for finding in found if finding.has_reproducer), found[0]).reproducer


def main(options: Namespace) -> Status:
    """Of several ranks, the one that fared worst is shown in full."""
    if options.output is not None:
        files.check(options.output)
    reproducer.check(options)
    ranks = sorted(records_of(options.trace), key=lambda trace: trace.rank)
    if len({trace.rank for trace in ranks}) < len(ranks) or len({trace.world_size for trace in ranks}) > 1:
        raise UsageError(f"{options.trace} holds the traces of several runs; name one of its files")
    worst = max(ranks, key=_gravity)
    if len(ranks) > 1:
        lines = [f"Rank {trace.rank}: {verdict(trace)}" for trace in ranks]
        show([*lines, f"\nRank {worst.rank} in full:"])
    show(render_trace(worst))
    if len(ranks) < worst.world_size:
        say(f"this covers {len(ranks)} of the job's {worst.world_size} ranks; the others were not checked.")

    def data() -> Any:
        each = [Trace(trace).to_dict() for trace in ranks]
        return {"ranks": each} if len(each) > 1 else each[0]

    if options.output:
        files.write_report(options.output, lambda: trace_page(worst, ranks), data)
        say(f"wrote {options.output}")
    reproducer.write(_first_reproducer([worst, *ranks]), options)
    broken, empty, _ = _gravity(worst)
    return Status.FOUND if broken else Status.UNDETERMINED if empty else Status.CLEAN
