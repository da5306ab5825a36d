"""`precaudit compare`."""

from argparse import Namespace

from precaudit.api.compare import Comparison, compare
from precaudit.cli import reproducer
from precaudit.cli.console import Status, say
from precaudit.records.comparison import EQUIVALENT, Verdict
from precaudit.report import files
from precaudit.report.comparison import render_comparison
from precaudit.report.pages.comparison import comparison_page
from precaudit.report.terminal import show


def main(options: Namespace) -> Status:
    if options.output is not None:
        files.check(options.output)
    reproducer.check(options)
    return conclude(compare(options.a, options.b), options)


def conclude(result: Comparison, options: Namespace) -> Status:
    show(render_comparison(result))
    if options.output:
        files.write_report(
            options.output, lambda: comparison_page(result, (options.a, options.b)), result.to_dict
        )
        say(f"wrote {options.output}")
    reproducer.write(result.reproducer, options)
    if result.verdict is Verdict.UNDETERMINED:
        return Status.UNDETERMINED
    return Status.CLEAN if result.verdict in EQUIVALENT else Status.FOUND
