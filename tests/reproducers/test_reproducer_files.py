"""Where a reproducer is written, from the command line too, and what a foreign trace cannot put into one."""

import ast
import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from common import traced_call
from reproducer_kit import silu, status

import precaudit
from precaudit import UsageError
from precaudit.cli import main
from precaudit.records.reproducer.kept import Statement, Term

X = Term("name", "x")


@pytest.fixture
def run():
    x = torch.linspace(-2, 2, 60)
    return traced_call(lambda: silu(x, "factor"), keep_mb=1)


def test_it_replaces_only_an_unedited_reproducer(run, tmp_path):
    script, write = tmp_path / "new" / "repro.py", run.findings[0].write_reproducer
    assert write(script) == write(script) == script
    script.write_text(edited := script.read_text() + "# my notes\n")
    with pytest.raises(UsageError, match="left alone"):
        write(script)
    assert script.read_text() == edited


@pytest.mark.parametrize("name", ["model.py", "model.safetensors"])
def test_it_leaves_the_users_files_alone(name, run, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=f"{name}: it is not .* left alone"):
        run.findings[0].write_reproducer(tmp_path / "model.py")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.parametrize("path", ["repro.safetensors", "", None])
def test_a_path_that_is_no_script(path, run):
    with pytest.raises(UsageError, match="a reproducer"):
        run.findings[0].write_reproducer(path)


def test_no_report_holds_the_inputs(run):
    plain = traced_call(lambda: F.silu(torch.linspace(-2, 2, 60)))
    for data in (run.to_dict(), precaudit.compare(plain, run).to_dict()):
        assert data["findings"] and "x_storage" not in json.dumps(data)


def tampered(run, tmp_path, site=None, **changes):
    """The finding of a trace file in which the kept program was changed."""
    (kept,) = run.record.kept
    kept = replace(kept, site=site or kept.site, program=replace(kept.program, **changes))
    precaudit.Trace(replace(run.record, kept=[kept])).save(tmp_path / "run.precaudit")
    return precaudit.load(tmp_path / "run.precaudit").findings[0]


@pytest.mark.parametrize(
    "statement",
    [
        *(
            Statement("result", target, (X,))
            for target in (
                "print",
                "os.getcwd",
                "torch.os.getcwd",
                "torch.save",
                "torch.load",
                "torch.CompilationUnit",
                "torch.ops.load_library",
                "torch.ops.aten.from_file",
                "torch.tanh(x); torch.tanh",
                "operator.methodcaller",
                ".__class__",
                ".numpy",
            )
        ),
        Statement("result", "getattr", (X, Term("str", "__class__"))),
        Statement("result = y", "torch.tanh", (X,)),
        Statement("torch", "torch.tanh", (X,)),
        Statement("result", "torch.tanh", (X,), (("a=1, b", X),)),
        *(
            Statement("result", "torch.tanh", (Term(kind, "sys"),))
            for kind in ("name", "literal", "int", "float", "torch", "source")
        ),
    ],
)
def test_a_trace_cannot_put_other_code_into_it(statement, run, tmp_path):
    tampered(run, tmp_path, statements=(Statement("result", "torch.tanh", (X,)),)).write_reproducer(
        tmp_path / "ok.py"
    )
    with pytest.raises(UsageError, match="cannot write the reproducer"):
        tampered(run, tmp_path, statements=(statement,)).write_reproducer(tmp_path / "repro.py")
    assert not list(tmp_path.glob("repro*"))


@pytest.mark.parametrize(
    "changes",
    [{"modules": ("pip.__main__",)}, {"settings": (("x = 1", X),)}, {"blocks": ()}, {"returned": ()}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_damaged_program(changes, run, tmp_path):
    with pytest.raises(UsageError, match="cannot write the reproducer"):
        tampered(run, tmp_path, **changes).write_reproducer(tmp_path / "repro.py")


def test_text_stays_text(run, tmp_path):
    text = '"\'\'\'"""\\\r\nmarker = 1\x1b\u2028{0}'
    (kept,) = run.record.kept
    site = replace(kept.site, module=text, file=text)
    statement = Statement("result", "torch.einsum", (Term("str", text), X))
    checks = (replace(kept.program.checks[0], output=text),)
    finding = tampered(run, tmp_path, site, statements=(statement,), torch_version=text, checks=checks)
    source = finding.write_reproducer(tmp_path / "repro.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    assert source.isascii() and "\x1b" not in source
    assert not any(isinstance(node, ast.Name) and node.id == "marker" for node in nodes)
    assert sum(isinstance(node, ast.Constant) and node.value == text for node in nodes) == 2


def test_an_op_that_is_not_defined_is_not_taken_for_the_fault(run, tmp_path, capsys):
    finding = tampered(run, tmp_path, statements=(Statement("result", "torch.ops.absent.op.default", (X,)),))
    assert status(finding.write_reproducer(tmp_path / "repro.py")) == 2
    assert "name its module on the command line" in capsys.readouterr().err


def test_compare_and_report_write_one_without_torch(run, tmp_path):
    traced_call(lambda: F.silu(torch.linspace(-2, 2, 60))).save(tmp_path / "a.precaudit")
    run.save(tmp_path / "b.precaudit")
    program = "import sys; sys.modules['torch'] = None; from precaudit.cli import main; sys.exit(main())"
    for words, expected in (("compare a.precaudit b.precaudit", 1), ("report b.precaudit", 0)):
        script = tmp_path / f"{expected}.py"
        command = [sys.executable, "-c", program, *words.split(), "--reproducer", script.name]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == expected and f"Next: python {script.name}" in ended.stderr
        assert status(script) == 1


SCRIPT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(sys.argv[1]))
model(torch.randn(4, 8))
"""


def test_diff_says_which_option_to_add_and_it_works(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["diff", "-q", "train.py none", "train.py tanh", "--reproducer"]
    assert main([*command, "train.py"]) == 2 and (tmp_path / "train.py").read_text() == SCRIPT
    assert main([*command, "repro.py"]) == 1 and not (tmp_path / "repro.py").exists()
    advice = re.search(r"--keep-inputs '.*?'", capfd.readouterr().err)[0]
    assert main([*command, "repro.py", *shlex.split(advice)]) == 1
    assert "approximate='tanh'" in (tmp_path / "repro.py").read_text()
