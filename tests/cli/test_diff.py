"""`precaudit diff`."""

import json
import os
import shlex
import site
import venv
from pathlib import Path

import pytest

import precaudit
from precaudit.cli import main

# It sets no seed, and casts its model and its first batch before the first model call.
SCRIPT = """
import sys, torch
from torch import nn
print("the script's own output")
if "--fail" in sys.argv:
    sys.exit(5)
gelu = nn.GELU("tanh" if "--tanh" in sys.argv else "none")
model = nn.Sequential(nn.Linear(16, 32), gelu, nn.Linear(32, 4))
dtype = torch.bfloat16 if "--bf16" in sys.argv else torch.float32
model.to(dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 32, 16):
    optimizer.zero_grad()
    model(x.to(dtype)).float().square().mean().backward()
    optimizer.step()
"""
PLAIN = "'my train.py'"


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "my train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)


def test_a_rounded_first_side_is_traced_again(tmp_path, capfd):
    sides = f"python {PLAIN} --bf16", PLAIN
    assert main(["diff", "--steps", "2", "--keep", "traces", "-o", "report.json", *sides]) == 0
    out, err = capfd.readouterr()
    assert "tracing a again: it starts from rounded values" in err
    assert "own output" in err
    assert "own output" not in out
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["basis"]) == ("reduced_precision", "shadows")
    assert precaudit.compare("traces/a.precaudit", "traces/b.precaudit").basis == "shadows"


def test_a_bug_beneath_the_rounding_and_no_file_left_behind(tmp_path, capfd):
    assert main(["diff", "-q", "--steps", "1", PLAIN, f"{PLAIN} --bf16 --tanh ; touch $HOME"]) == 1
    out, err = capfd.readouterr()
    assert "aten.gelu" in out
    assert "precaudit:" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["my train.py"]


def test_a_failing_script_is_no_verdict(capfd):
    assert main(["diff", f"{PLAIN} --fail", PLAIN]) == 2
    assert "ended with status 5" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("side", "says"),
    [
        ("my train.py", "needs quotes of its own"),
        ("'my train.py", "no closing quotation"),
        (" ", "B is empty"),
        (f"absent/bin/python {PLAIN}", "which does not exist"),
        (f"--ranks 2 python {PLAIN}", "put the interpreter of B first"),
    ],
)
def test_a_bad_side_is_named_before_anything_runs(side, says, capfd):
    assert main(["diff", PLAIN, side]) == 2
    err = capfd.readouterr().err
    assert says in err
    assert "tracing" not in err


def test_no_value_from_a_command_line_is_in_the_report_or_the_log(tmp_path, capfd):
    side = f"{tmp_path / 'my train.py'!s}".join("''") + " --token hush1 --key=hush2 -phush3 user=hush4 --tanh"
    assert main(["diff", "--steps", "1", "-o", "report.md", PLAIN, side]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "my train.py --token ... --key=... ... --tanh (b)" in report
    assert "hush" not in report + "".join(capfd.readouterr())


def test_a_number_that_python_reads_is_settled_by_steering(tmp_path, capfd):
    reading = "model[1].register_forward_hook(lambda _, x, y: y * (1 + y.std().item()))\nmodel.to(dtype)"
    (tmp_path / "my train.py").write_text(SCRIPT.replace("model.to(dtype)", reading))
    assert main(["diff", "--steps", "1", "--keep", "traces", PLAIN, f"{PLAIN} --bf16"]) == 0
    out, err = capfd.readouterr()
    assert "tracing b again: rounding may have reached the shadows, as at my train.py" in err
    assert "verdict reduced_precision, basis shadows" in out
    kept = [precaudit.load(f"traces/{name}.precaudit").record.steered for name in ("b", "b-steered")]
    assert kept == [False, True]


def environment(folder, *, version=None):
    """An interpreter that has this one's packages, and one `version` of a library. Or else it is bare."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    if version:
        inherited = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (packages / "inherited.pth").write_text("".join(inherited))
        (packages / "library.py").write_text(f"EPS = 1e-{version}")
        (listed := packages / f"library-{version}.dist-info").mkdir()
        (listed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: library\nVersion: {version}\n")
    return folder / "bin" / "python"


def test_each_side_has_its_own_interpreter_and_variables(tmp_path, capfd):
    (tmp_path / "norm.py").write_text(
        "import os, torch, library\n"
        "norm = torch.nn.LayerNorm(8, library.EPS)\n"
        "norm(torch.randn(4, 8))\n"
        "print('sees', os.environ.get('FLAG'))"
    )
    old, new = environment(tmp_path / "old", version=5), environment(tmp_path / "new", version=2)
    assert main(["diff", "-o", "report.md", f"{old} -u norm.py", f"FLAG=hush {new} norm.py"]) == 1
    out, err = capfd.readouterr()
    assert "eps" in out and "library 5 against 2" in " ".join(out.split())
    assert "sees None" in err and "sees hush" in err and "hush" not in (tmp_path / "report.md").read_text()


def test_a_variable_after_an_option_is_no_script(capfd):
    assert main(["diff", "--start 4 FLAG=hush train.py", "train.py"]) == 2
    said = capfd.readouterr().err
    assert "put the variables of A first" in said and "hush" not in said


def test_an_environment_without_precaudit(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    bare = environment(tmp_path / "bare")
    (tool := bare.with_name("tool")).write_text(f"#!{bare}\n")
    tool.chmod(0o755)
    for side in (f"{bare} {PLAIN}", str(tool)):
        assert main(["diff", PLAIN, side]) == 2
        assert f"{bare} -m pip install" in capfd.readouterr().err


OLD_TRANSFORMERS = """
import os, sys
sys.path.remove(os.path.dirname(__file__))
this = sys.modules.pop("transformers")
import transformers
def GemmaConfig(**settings):
    config = transformers.GemmaConfig(**settings)
    config.hidden_act = "gelu"
    return config
GemmaForCausalLM = transformers.GemmaForCausalLM
sys.modules["transformers"] = this
"""


def test_the_example_of_an_upgrade(tmp_path, capfd):
    """The old release is stood in for by this one, with the default activation that 4.38.0 has."""
    listing = tmp_path / "old" / "transformers-4.38.0.dist-info"
    listing.mkdir(parents=True)
    (listing / "METADATA").write_text("Name: transformers\nVersion: 4.38.0\n")
    (tmp_path / "old" / "transformers.py").write_text(OLD_TRANSFORMERS)
    example = shlex.quote(str(Path(__file__).parents[2] / "docs" / "examples" / "upgraded_library.py"))
    path = os.pathsep.join([str(tmp_path / "old"), str(Path(precaudit.__file__).parents[1])])
    assert main(["diff", "-q", f"PYTHONPATH={shlex.quote(path)} {example}", example]) == 1
    report = " ".join(capfd.readouterr().out.split())
    assert "aten.gelu in model.layers.0.mlp.act_fn" in report
    assert "approximate='none' in a against 'tanh' in b" in report
    assert "transformers 4.38.0 against" in report
