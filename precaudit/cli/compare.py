"""`precaudit compare`."""

from argparse import Namespace
from pathlib import Path

from precaudit.api.compare import Comparison, compare
from precaudit.cli import reproducer
from precaudit.cli.console import Status, say
from precaudit.records.comparison import EQUIVALENT, Verdict
from precaudit.report import files
from precaudit.report.comparison import comparison_page, render_comparison
from precaudit.report.terminal import show


def main(options: Namespace) -> Status:
    if options.output is not None:
        files.check(options.output)
    reproducer.check(options)
    # The folders above a trace may name a user or a project, and reports are shared.
    names = [Path(side).name or side for side in (options.a, options.b)]
    return conclude(compare(options.a, options.b), options, names)


def conclude(result: Comparison, options: Namespace, names: list[str]) -> Status:
    show(render_comparison(result))
    if options.output:
        files.write_report(options.output, lambda: comparison_page(result, names), result.to_dict)
        say(f"wrote {options.output}")
    reproducer.write(result.reproducer, options)
    if result.verdict is Verdict.UNDETERMINED:
        return Status.UNDETERMINED
    return Status.CLEAN if result.verdict in EQUIVALENT else Status.FOUND
