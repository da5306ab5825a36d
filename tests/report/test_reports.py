"""Reports as HTML, Markdown and JSON, and the HTML in a real browser."""

import json
import re
from dataclasses import replace
from html import unescape

import pytest
import torch
from browser import CHROMIUM, DRIVER, chromium, prefer
from common import data, loss_of, net, traced_call, traced_fit
from markdown_it import MarkdownIt
from torch import nn

import precaudit
from precaudit.diagnose.accuracy import Cause
from precaudit.report import charts
from precaudit.report.comparison import comparison_page
from precaudit.report.document import LogPlot, Series, in_full
from precaudit.report.trace import trace_page

NAMES = [
    "<script>",
    "</script><script>window['hit']=1</script>",
    "<img src=x onerror=alert(1)>",
    "a|b *c* _d_ [e](f) `g` &amp; {{ 7*7 }} \"'",
    "<!--\x1b[31m",
]


def oddly_named(act):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Sequential(nn.Linear(24, 24), act))
    return model


def overflowing():
    model = nn.Sequential()
    model.add_module(NAMES[1], nn.Linear(24, 4).half())
    return traced_call(lambda: model(data()[0].half()).abs().add(20).exp() * 0, model)


@pytest.fixture(scope="module")
def results():
    a, b = (traced_fit(oddly_named(nn.GELU(kind)), data(), steps=2) for kind in ("none", "tanh"))
    return {
        "trace": a,
        "broken": overflowing(),
        "empty": traced_call(lambda: torch.arange(3)),
        "own_only": traced_call(lambda: net()(data()[0]), own_only=True),
        "fp64": traced_call(lambda: torch.ones(3, dtype=torch.float64) + 1),
        "bug": precaudit.compare(a, b),
        "identical": precaudit.compare(a, a),
        "undetermined": precaudit.compare(a, traced_call(lambda: torch.ones(3) + 1)),
        "sweep": precaudit.sweep(oddly_named(nn.Tanh()), data(), loss_of, modes=["fp32", "bf16"]),
        "audit": precaudit.audit.matmul(torch.randn(4, 64) * 1e4, torch.randn(64, 4) * 100),
        "advice": precaudit.advise(net(), data()[0], mode="bf16", max_rel=3e-3),
        "budget": precaudit.budget(net(), data()[0], mode="bf16"),
    }


KINDS = "trace broken empty own_only fp64 bug identical undetermined sweep audit advice budget".split()  # noqa: SIM905


def written(result, path):
    result.write_report(path)
    return path.read_text(encoding="utf-8")


def charts_of(page):
    return {block.title: block for block in in_full(page.blocks) if hasattr(block, "caption")}


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_is_written_in_every_format(results, kind, tmp_path):
    result = results[kind]
    page = written(result, tmp_path / "new" / "r.HTML")
    verdict = unescape(re.search("<h1>(.*)</h1>", page)[1])
    assert len(verdict) > 20 and not re.search(r"https?://|<link| src=\"", page)
    rendered = MarkdownIt("commonmark").enable("table").render(written(result, tmp_path / "r.md"))
    assert unescape(re.search("<strong>(.*)</strong>", rendered)[1]) == verdict
    assert json.loads(written(result, tmp_path / "r.json"), parse_constant=pytest.fail) == result.to_dict()
    assert result._repr_html_().startswith("<iframe")


@pytest.mark.parametrize("kind", ["trace", "bug", "undetermined", "advice", "budget"])
def test_the_verdict_is_the_terminals(results, kind):
    assert " ".join(repr(results[kind]).split()).startswith(results[kind]._page().verdict)


@pytest.mark.parametrize("kind", KINDS)
def test_what_to_do_comes_before_any_table_or_term_of_art(results, kind):
    said = repr(results[kind])
    opening = said[: re.search(r"^(Next|Remedy|To decide it)\b", said, re.MULTILINE).start()]
    assert " ".join(opening.split()).startswith(results[kind]._page().verdict)
    assert not re.search("shadow|ULP|own error|real gap", opening)


def test_a_comparison_explains_the_shadows_that_it_has(results):
    assert "that copy is its shadow" in " ".join(str(results["bug"]).split())
    assert "basis shadows" in str(results["bug"])
    without = " ".join(str(precaudit.compare(results["own_only"], results["own_only"])).split())
    assert "there are not two to compare" in without and "was also repeated" not in without


def test_names_stay_text_in_markdown(results, tmp_path):
    rendered = MarkdownIt("commonmark").enable("table").render(written(results["sweep"], tmp_path / "r.md"))
    assert set(re.findall(r"<([a-z]+|!)", rendered)) <= set("h p strong table thead tbody tr th td".split())  # noqa: SIM905
    cells = {unescape(cell) for cell in re.findall("<td>(.*)</td>", rendered)}
    assert {f"{name}.0".replace("\x1b", "\\x1b") for name in NAMES} & cells >= {f"{NAMES[3]}.0", "<script>.0"}


def test_a_bad_path_is_refused_and_nothing_is_lost(results, tmp_path):
    (tmp_path / "kept.txt").write_text("mine")
    (tmp_path / "folder.html").mkdir()
    for path, said in (
        ("kept.txt", "end its name in"),
        ("folder.html", "folder"),
        ("kept.txt/r.md", "cannot write"),
    ):
        with pytest.raises(precaudit.UsageError, match=said):
            results["trace"].write_report(tmp_path / path)
    with pytest.raises(precaudit.UsageError, match="not to int"):
        results["trace"].write_report(3)
    assert (tmp_path / "kept.txt").read_text() == "mine" and len(list(tmp_path.iterdir())) == 2


def test_a_trace_that_has_not_run_leaves_the_notebook_its_text():
    assert precaudit.trace()._repr_html_() is None


def test_the_pictures_of_a_trace_hold_its_figures(results):
    run = results["trace"]
    found = charts_of(trace_page(run.record))
    assert found["Error over steps"].series[1].values == [step.own_rel for step in run.steps]
    assert sum(found["Error in ULPs of float32"].counts["own error"]) == sum(
        op.own.measured for op in run.ops
    )
    depth = found["Error along the model, in step 0"]
    assert depth.series[1].values[0] == run.ops[0].own.rel and set(depth.bands) == {"forward", "backward"}
    bars = found["Own error by module and cause"].bars
    assert all(sum(bar.shares) == pytest.approx(1) for bar in bars) and "<script>.0" in [
        b.label for b in bars
    ]


def test_a_finding_is_marked_at_its_op(results):
    page = trace_page(results["broken"].record)
    plot = charts_of(page)["Error along the model"]
    position, name = plot.marks[0]
    assert page.tone == "bad" and name.startswith("overflow") and plot.labels[position].startswith("aten.exp")


def test_what_was_not_checked_is_at_the_top():
    def through_numpy():
        x = torch.ones(4) * 0.1
        x.numpy()[:] = 3
        return x + 1

    page = trace_page(traced_call(through_numpy).record)
    assert page.tone == "warning" and next(in_full(page.blocks)).title.startswith("Not checked")


@pytest.mark.parametrize(
    ("other", "label"),
    [
        (lambda: traced_fit(net(act=nn.Softsign()), data()), "act.<out> (forward)"),
        (lambda: traced_fit(net(), data(), dtype=torch.bfloat16), "up.<out> (forward)"),
        (lambda: traced_fit(net(), data(), loss_fn=lambda m, b: loss_of(m, b).sqrt()), "(backward)|<out>"),
        (
            lambda: traced_fit(m := net(), data(), optimizer=torch.optim.SGD(m.parameters(), 0.1)),
            "parameter ",
        ),
    ],
)
def test_the_origin_is_marked_where_the_runs_part(other, label):
    diff = precaudit.compare(traced_fit(net(), data()), other())
    plot = charts_of(comparison_page(diff))["Where the runs part"]
    position, name = plot.marks[0]
    assert name.startswith("runs part: " if diff.verdict == "reduced_precision" else "origin: ")
    assert any(part in plot.labels[position] for part in label.split("|"))
    assert [series.name for series in plot.series[:2]] == ["shadows' gap", "real gap"]


def test_a_crowded_plot_keeps_its_spike_and_its_nan():
    values = [1e-7] * 50_000
    values[12_345], values[40_000] = 1e-2, float("nan")
    names = [f"op {i}" for i in range(len(values))]
    drawn = charts.svg(LogPlot("t", "", names, names, [Series("error", values)]))
    assert "op 12345\nerror: 1.0e-02" in drawn and "op 40000\nerror: nan" in drawn and len(drawn) < 100_000


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver on PATH")
    pytest.importorskip("selenium")
    with chromium() as driver:
        yield driver


@pytest.fixture
def opened(browser, tmp_path):
    def load(result):
        result.write_report(tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())
        return browser

    yield load
    assert browser.get_log("browser") == []


def find(page, selector):
    return page.find_element("css selector", selector)


def column(page, name):
    return page.execute_script(
        """const headers = [...document.querySelectorAll(".grid th")];
        const at = headers.findIndex((th) => th.textContent === arguments[0]);
        return [...document.querySelectorAll(".grid tbody tr")].map((row) => row.cells[at].textContent);""",
        name,
    )


def sort_by(page, name):
    page.find_element("xpath", f"//section//th/button[.='{name}']").click()


@pytest.mark.parametrize("kind", ["trace", "broken", "bug", "sweep"])
def test_names_stay_text_in_the_browser(results, opened, kind):
    page = opened(results[kind])
    assert len(page.find_elements("css selector", "script")) == 2 and not page.find_elements(
        "tag name", "img"
    )
    assert page.execute_script("return window.hit") is None
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    find(page, ".grid input").send_keys("<script>window")
    names = column(page, "name" if kind == "bug" else "module")
    assert names and all(name.startswith(NAMES[1]) for name in names)


def test_long_names_neither_swell_a_row_nor_leave_a_plot(opened):
    model = nn.ModuleDict({"language_model": nn.ModuleDict({"text_encoder_with_a_long_name": net()})})
    inner = model.language_model.text_encoder_with_a_long_name
    page = opened(traced_call(lambda: loss_of(inner, data()), model))
    heights = {row.size["height"] for row in page.find_elements("css selector", ".grid tbody tr")}
    assert max(heights) < 30
    assert page.execute_script(
        "const table = document.querySelector('.grid .scroll'); return table.scrollWidth <= table.clientWidth"
    )
    name = "language_model.text_encoder_with_a_long_name.up"
    assert find(page, f".grid td[title='{name}']").get_attribute("textContent") == name
    assert name in find(page, "svg").text.replace("\n", "")
    outside = """return [...document.querySelectorAll("svg text")].filter((label) => {
        const box = label.getBBox(), { width, height } = label.ownerSVGElement.viewBox.baseVal;
        return box.x < 0 || box.y < 0 || box.x + box.width > width || box.y + box.height > height;
    }).map((label) => label.textContent);"""
    assert page.execute_script(outside) == []


def test_the_table_sorts_filters_and_turns_pages(results, opened):
    run = results["trace"]
    page = opened(run)
    assert find(page, "output").text == f"1 to 50 of {len(run.ops)}"
    sort_by(page, "#")
    find(page, ".next").click()
    assert column(page, "#") == [str(i) for i in range(50, min(100, len(run.ops)))] != []
    for descending in (True, False):
        sort_by(page, "total error")
        expected = sorted((op.total.rel for op in run.ops), reverse=descending)[:50]
        assert [float(x) for x in column(page, "total error")] == pytest.approx(expected, rel=0.06, abs=0)
    find(page, ".grid input").send_keys("GELU backward")
    gelus = [op for op in run.ops if op.site.op == "aten.gelu_backward"]
    assert column(page, "line") == [f"common.py:{op.site.line}" for op in gelus] != []
    find(page, ".grid input").send_keys(" nonsense")
    assert find(page, "output").text == "No op result matches"


def test_light_and_dark(results, opened):
    page = opened(results["bug"])

    def is_dark():
        return int(re.search(r"\d+", find(page, "body").value_of_css_property("background-color"))[0]) < 64

    for scheme in ("light", "dark"):
        prefer(page, scheme)
        assert is_dark() == (scheme == "dark")
    find(page, "#theme").click()
    assert not is_dark()


def test_fifty_thousand_ops_put_only_one_page_in_the_document(results, opened):
    record = results["own_only"].record
    page = opened(precaudit.Trace(replace(record, ops=(record.ops * 50_000)[:50_000])))
    assert find(page, "output").text == "1 to 50 of 50,000"
    assert page.execute_script("return document.querySelectorAll('*').length") < 5000


def test_a_notebook_and_the_report_do_not_style_each_other(results, browser, tmp_path):
    frames = results["trace"]._repr_html_() + results["bug"]._repr_html_()
    notebook = f"<meta charset=utf-8><style>h1, td {{display: none}}</style><h2>mine</h2>{frames}"
    (tmp_path / "notebook.html").write_text(notebook, encoding="utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    assert find(browser, "h2").value_of_css_property("font-size") == "24px"
    for frame in browser.find_elements("tag name", "iframe"):
        browser.switch_to.frame(frame)
        assert find(browser, "h1").is_displayed() and find(browser, ".grid td").is_displayed()
        assert browser.execute_script("return innerHeight >= document.body.offsetHeight")
        browser.switch_to.default_content()
    assert browser.get_log("browser") == []


def test_a_notebook_that_drops_the_frame_shows_the_text(results, browser, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{results['bug']._repr_html_()}", "utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    assert find(browser, "body").text == ""
    # JupyterLab does this to a notebook that is not trusted, and keeps the style element.
    browser.execute_script("document.querySelector('iframe').remove()")
    assert find(browser, "body").text.split() == repr(results["bug"]).split()


@pytest.mark.parametrize("ink", ["rgb(255, 255, 255)", "rgb(0, 0, 0)"])
def test_the_frame_follows_the_notebooks_theme(results, browser, tmp_path, ink):
    notebook = f"<meta charset=utf-8><body style='color: {ink}'>{results['bug']._repr_html_()}"
    (tmp_path / "notebook.html").write_text(notebook, encoding="utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    scheme = "return document.querySelector('iframe').contentDocument.documentElement.style.colorScheme"
    assert browser.execute_script(scheme) == ("dark" if "255" in ink else "light")


def test_every_cause_has_its_own_colour_and_a_fault_is_red(results, opened):
    colours = opened(results["trace"]).execute_script(
        """const figure = [...document.querySelectorAll("figure")].at(-1);
        const colour = (name) => getComputedStyle(name.firstChild).backgroundColor;
        const names = [...figure.querySelectorAll(".legend span")];
        return names.map((name) => [name.textContent, colour(name)]);"""
    )
    assert [name for name, _ in colours] == list(Cause)
    assert len({colour for _, colour in colours} - {"rgba(0, 0, 0, 0)"}) == len(Cause)
    red, green, blue = map(int, re.findall(r"\d+", dict(colours)[Cause.BEYOND]))
    assert red > 2 * max(green, blue)
