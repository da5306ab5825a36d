"""The manual's examples run and print what it shows, and its links lead somewhere.

A page's blocks run in order, in one namespace, in a copy of `docs/examples`:

- `python` is executed. If a `text` block follows directly, that is what it must print.
- `console` holds commands after `$ `, each with what it must print.
- A block after `<!-- not run: why -->` is excused. If it is Python, it must still compile.

In the output, `...` stands for any text. Line breaks and measured figures, which vary by CPU, may differ.
"""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import precaudit
from precaudit.diagnose.compare import messages
from precaudit.diagnose.findings.wording import HARMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(
    r"^(?P<excuse><!-- not run: \S.* -->\n)?```(?P<language>\w*)\n(?P<text>(?s:.*?))^```$", re.M
)
_FIGURE = re.compile(r"(?<![\w.:])(\d+\.\d+(e[-+]\d+)?%?|\d+%|\d{1,3}(,\d{3})+|0)(?!\w|\.\w)")


class Block(NamedTuple):
    language: str
    text: str
    lines_before: int
    excused: bool


def blocks_of(page):
    source = page.read_text(encoding="utf-8")
    found = [
        Block(m["language"], m["text"], source.count("\n", 0, m.start("text")), bool(m["excuse"]))
        for m in _BLOCK.finditer(source)
    ]
    assert 2 * len(found) == source.count("```"), "a block is indented or not closed"
    return found


def assert_shows(printed, shown):
    def plain(text):
        return " ".join(_FIGURE.sub("#", text).split())

    pattern = ".*".join(re.escape(plain(part)) for part in re.split(r"^\s*\.\.\.$", shown, flags=re.M))
    assert re.fullmatch(pattern, plain(printed)), f"the page shows\n\n{shown}\nbut the output is\n\n{printed}"


def run_commands(text):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        program, *words = shlex.split(command)
        launcher = [sys.executable] if program == "python" else [sys.executable, "-m", program]
        done = subprocess.run([*launcher, *words], capture_output=True, text=True, timeout=300)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        # `run` leaves standard output to the script, and reports on standard error.
        assert_shows(done.stdout + (done.stderr if words[0] == "run" else ""), shown)


def run_examples(page):
    namespace, printed = {"__name__": "__main__"}, None
    for block in blocks_of(page):
        before, printed = printed, None
        if block.language == "python":
            # With its line numbers in the page, so that tracebacks and traces point there.
            code = compile("\n" * block.lines_before + block.text, str(page), "exec")
        if block.excused:
            continue
        if block.language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(code, namespace)
            printed = output.getvalue()
        elif block.language == "console":
            assert block.text.startswith("$ ")
            run_commands(block.text)
        else:
            assert block.language == "text" and before, f"nothing runs line {block.lines_before + 1}"
            assert_shows(before, block.text)
    return namespace


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs" / "examples", tmp_path / "examples"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("COLUMNS", "110")
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run_examples(page)


@pytest.fixture
def without_downloads(monkeypatch):
    """Tiny random models of the same classes stand in for the pretrained ones."""
    transformers = pytest.importorskip("transformers")

    def gpt2(name, **settings):
        sizes = {
            "vocab_size": 50,
            "n_embd": 16,
            "n_layer": 1,
            "n_head": 2,
            "bos_token_id": 0,
            "eos_token_id": None,
        }
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **settings))

    def resnet(name):
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=1000)
        return transformers.ResNetForImageClassification(config)

    def tokenize(text, return_tensors):
        return transformers.BatchEncoding({"input_ids": torch.tensor([[len(word) for word in text.split()]])})

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", gpt2)
    monkeypatch.setattr(transformers.AutoModelForImageClassification, "from_pretrained", resnet)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenize)
    monkeypatch.setattr(transformers.logging, "set_verbosity_error", lambda: None)


_ONLY_IN_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="these are its faults")


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("advise_gpt2.py", "...\nThe largest share of the error of logits\n..."),
        ("pretrained.py", "=== resnet-50, fp32 ===\n...\n=== distilgpt2, bf16 autocast ===\n..."),
        (
            "sampler_and_trainer.py",
            "...\nverdict different_math\n...\nat temperature 0.7: Rounding, not a bug\n...",
        ),
        pytest.param(
            "torch_faults.py",
            "shift: warning: miscompiled\n...\npool: warning: miscompiled\n...\n"
            "norm: warning: inaccurate_op\n...",
            marks=_ONLY_IN_2_13,
        ),
    ],
    ids=lambda value: value.removesuffix(".py") if value.endswith(".py") else "",
)
def test_the_scripts_that_pages_link_to_run(script, shown, without_downloads, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script])
    torch.manual_seed(0)
    runpy.run_path(os.fspath(ROOT / "docs" / "examples" / script), run_name="__main__")
    assert_shows(capsys.readouterr().out, shown)


def written(tmp_path, *blocks):
    page = tmp_path / "page.md"
    page.write_text("".join(f"```{language}\n{text}\n```\n" for language, text in blocks))
    return page


def test_blocks_share_a_namespace_and_an_excused_one_is_only_compiled(tmp_path):
    page = tmp_path / "page.md"
    excused = "<!-- not run: it needs a GPU -->\n```python\n{}\n```\n"
    page.write_text("```python\nx = 1\n```\n" + excused.format("x = 5") + "```python\nx += 1\n```\n")
    assert run_examples(page)["x"] == 2
    page.write_text(excused.format("x ="))
    with pytest.raises(SyntaxError) as caught:
        run_examples(page)
    assert caught.value.lineno == 3


def test_only_figures_and_line_breaks_may_differ(tmp_path):
    code = ("python", "print('gap 1.2e-07 in\\nblocks.2 at a.py:26, 40%\\nmore')")
    run_examples(written(tmp_path, code, ("text", "gap 0 in blocks.2 at a.py:26, 41%\n...")))
    for wrong in (
        "gap 0 in blocks.3 at a.py:26, 40%\n...",
        "gap 0 in blocks.2 at a.py:27, 40%\n...",
        "gap 0",
    ):
        with pytest.raises(AssertionError, match="the page shows"):
            run_examples(written(tmp_path, code, ("text", wrong)))


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        (("sh", "make"), "nothing runs"),
        (("text", "output"), "nothing runs"),
        (("console", "$ python -c 'print(1)'\n2"), "the page shows"),
        (("console", "$ python missing.py"), "missing.py"),
    ],
)
def test_a_block_that_is_not_run_or_not_true_fails(block, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        run_examples(written(tmp_path, block))


def prose_of(page):
    return re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./-]*)#([^)\s]+)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[\w-]+\.md)\)", prose_of(ROOT / "README.md").rpartition("## ")[2])
    assert sorted(listed) == [f"docs/{page.name}" for page in PAGES[2:]]


def test_the_code_names_only_pages_that_exist():
    files = [
        path for folder in ("precaudit", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")
    ]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.\w+", path.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_architecture_page_names_only_files_that_exist():
    package = Path(precaudit.__file__).parent
    paths = [
        os.fspath(path) + "/" * path.is_dir() for top in (package, ROOT / "tests") for path in top.rglob("*")
    ]
    paths = [path.replace(os.sep, "/") for path in paths]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text("utf-8"))
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    rows = [row for row in vars(messages).values() if isinstance(row, messages.Message)]
    causes = [row.kind for row in rows if isinstance(row.kind, str)]
    names = [*precaudit.__all__, *precaudit.Verdict, *precaudit.Basis, *HARMS, *causes]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []
