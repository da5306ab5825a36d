"""The pytest plugin. Pytest loads it in every project, so it imports the rest only for a marked test.

The marker traces a test's body, and not its fixtures. A baseline holds each result's error against fp64, and
the largest own error of each op in each module, without line numbers. A figure may grow to
`--precaudit-growth` times its saved value, or times one rounding in the saved format if that is larger. A new
or renamed op is held only through the results. Saving updates the tests that passed and keeps the others. A
run that compared or saved no test fails.
"""

import json
import math
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from precaudit.errors import PrecauditError

if TYPE_CHECKING:
    from precaudit.api.trace import Trace

Stored = dict[str, list[float]]
"""A test's figures by name: the error, and its floor."""

_FORMAT, _VERSION = "precaudit baseline", 1
_MARKER = (
    "precaudit(allow=(), allow_unaudited=False, exhaustive=False, own_only=False): trace the test, and "
    "fail it on an error or warning finding whose kind is not in `allow`"
)
_SHOWN = 5
_measured = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("precaudit", "numerical precision of tests marked `precaudit`").addoption
    add("--precaudit-save", metavar="FILE", help="save the errors of the passing tests as a baseline")
    add("--precaudit-compare", metavar="FILE", help="fail a test whose errors have grown past this baseline")
    growth = "how many times larger than in the baseline an error may be (default 2)"
    add("--precaudit-growth", metavar="FACTOR", type=float, default=2.0, help=growth)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if config.getoption("precaudit_save") is not None or config.getoption("precaudit_compare") is not None:
        config.pluginmanager.register(_Baselines(config), "precaudit-baselines")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    marker = item.get_closest_marker("precaudit")
    if marker is None:
        return (yield)
    from precaudit.api.trace import trace

    options = dict(marker.kwargs)
    allow, allow_unaudited = options.pop("allow", ()), options.pop("allow_unaudited", False)
    if (
        marker.args
        or options.keys() - {"exhaustive", "own_only"}
        or not isinstance(allow, (str, list, tuple, set))
    ):
        pytest.fail(f"the marker takes only these keywords: {_MARKER.partition(':')[0]}", pytrace=False)
    with trace(quiet=True, **options) as run:
        result = yield
    problems = _problems(run, {allow} if isinstance(allow, str) else set(allow), allow_unaudited)
    if baselines := item.config.pluginmanager.get_plugin("precaudit-baselines"):
        problems += baselines.judge(item, run)
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
    return result


def _first(lines: list[str]) -> list[str]:
    from precaudit.report.text import safe

    return [*map(safe, lines[:_SHOWN]), *[f"and {len(lines) - _SHOWN:,} more"] * (len(lines) > _SHOWN)]


def _problems(run: "Trace", allow: set[str], allow_unaudited: bool) -> list[str]:
    from precaudit.diagnose.findings.kernels import doubts

    if not run.ops:
        return ["precaudit checked nothing: the test ran no floating-point op. Fixtures are not traced."]
    serious = [found for found in run.findings if found.severity.level]
    places = {found.site.place for found in serious}
    serious += [found for found in doubts(run.record) if found.site.place not in places]
    problems = _first([str(found) for found in serious if found.kind not in allow])
    if run.unaudited and not allow_unaudited:
        problems += _first([f"not checked: {gap}" for gap in run.unaudited])
        problems.append("To accept what was not checked, mark the test with precaudit(allow_unaudited=True).")
    return problems


def _read(path: Path) -> dict[str, Stored]:
    try:
        stored = json.loads(path.read_bytes())
        if (stored["format"], stored["version"]) != (_FORMAT, _VERSION):
            raise ValueError
        return {
            test: {name: [float(error), float(floor)] for name, (error, floor) in figures.items()}
            for test, figures in stored["tests"].items()
        }
    except OSError as error:
        raise pytest.UsageError(f"cannot read the baseline {path}: {error.strerror or error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise pytest.UsageError(f"{path} is not a precaudit baseline of version {_VERSION}") from None


def _is_baseline(path: Path) -> bool:
    try:
        _read(path)
    except pytest.UsageError:
        return False
    return True


class _Baselines:
    """Under xdist, workers measure and judge. Their figures travel on the reports, and one process saves."""

    def __init__(self, config: pytest.Config) -> None:
        self.save, self.compare = (
            None if (path := config.getoption(name)) is None else config.invocation_params.dir / path
            for name in ("precaudit_save", "precaudit_compare")
        )
        self.growth: float = config.getoption("precaudit_growth")
        if not 1 <= self.growth < math.inf:
            raise pytest.UsageError(f"--precaudit-growth must be 1 or more, not {self.growth:g}")
        self.before = _read(self.compare) if self.compare else {}
        self.kept = _read(self.save) if self.save and self.save.exists() else {}
        self.passed: dict[str, Stored] = {}
        self.compared: set[str] = set()
        self.new: set[str] = set()
        self.said: list[tuple[str, bool]] = []

    def judge(self, item: pytest.Item, run: "Trace") -> list[str]:
        from precaudit.diagnose.baseline import Figure, figures, grown
        from precaudit.report import text

        now, stored = figures(run.record), self.before.get(item.nodeid)
        finite = {name: [x.error, x.floor] for name, x in now.items() if math.isfinite(x.error)}
        item.stash[_measured] = {"figures": finite, "compared": stored is not None}
        if stored is None:
            return []
        if not stored.keys() & now.keys():
            return ["precaudit compared nothing: the test shares no op or result with its baseline."]
        lines = []
        for growth in grown({name: Figure(x[0], x[1]) for name, x in stored.items()}, now, self.growth):
            op = growth.now.op
            where = f" at {op.site.file}:{op.site.line}, worst index {op.own.worst_index}" if op else ""
            lines.append(
                f"{growth.name}{where}: the error grew from {text.number(growth.before)} to "
                f"{text.number(growth.now.error)}; allowed {text.number(growth.allowed)}"
            )
        return _first(lines)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and _measured in item.stash:
            report.precaudit = item.stash[_measured]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (measured := getattr(report, "precaudit", None)) and not report.skipped:
            (self.compared if measured["compared"] else self.new).add(report.nodeid)
            if report.passed:
                self.passed[report.nodeid] = measured["figures"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput") or session.config.getoption("collectonly"):
            return
        if self.compare:
            opening = (
                f"compared {len(self.compared)} of the marked tests with"
                if self.compared
                else "NO test is in"
            )
            self.said.append((f"{opening} the baseline {self.compare}", bool(self.compared)))
            self.said += [
                (f"not in the baseline, so not compared: {test}", True) for test in sorted(self.new)
            ]
        if self.save:
            self.said.append(self._save(self.save))
        if not all(fine for _, fine in self.said) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _save(self, path: Path) -> tuple[str, bool]:
        from precaudit.records.outputs import Kind
        from precaudit.report.files import write_text

        if not self.passed:
            return f"NO test marked precaudit passed, so {path} was not written", False
        tests = dict(sorted((self.kept | self.passed).items()))
        try:
            content = json.dumps({"format": _FORMAT, "version": _VERSION, "tests": tests}, indent=1) + "\n"
            write_text(path, content, Kind("a baseline", _is_baseline))
        except PrecauditError as error:
            return str(error), False
        return f"saved {len(self.passed)} of the marked tests in the baseline {path}", True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line, fine in self.said:
            terminalreporter.write_line(f"precaudit: {line}", red=not fine)
