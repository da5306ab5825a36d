"""Saving and loading, and what happens to files that are not right."""

import copy
import json
import math
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from common import data, net, traced_call, traced_fit
from hypothesis import given, settings
from hypothesis import strategies as st

import precaudit
from precaudit import TraceFileError, compare, load
from precaudit.records import file
from precaudit.records.plain import plain
from precaudit.records.sealing import without_indices

RELEASED = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "run.precaudit"
    traced_fit(net(norm=True, dropout=0.1), data(8), steps=2, dtype=torch.bfloat16).save(path)
    return path


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewritten(source, target, changes):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members(source) | changes).items():
            if content is not None:
                archive.writestr(name, content)
    return target


def test_everything_survives(tmp_path):
    x = torch.tensor([1.0, 300.0, -1.0])
    run = traced_call(
        lambda: [(x.half() * 300).sqrt(), x.masked_fill(x < 0, -math.inf), x * 1j, x.argmax(), x[:0]]
    )
    run.save(tmp_path / "new folder" / "ünï.precaudit")
    loaded = load(tmp_path / "new folder" / "ünï.precaudit")
    shared = replace(run.record, ops=[without_indices(op) for op in run.ops])
    assert plain(loaded.record) == plain(shared)
    assert str(loaded) == str(run) and loaded.to_dict() == run.to_dict()
    assert any(op.own.rel == math.inf for op in loaded.ops) and any(
        op.nonfinite and math.isnan(op.nonfinite.low) for op in loaded.ops
    )
    assert ("value", -math.inf) in [
        argument for node in loaded.record.nodes.values() for argument in node.arguments
    ]
    assert loaded.environment["torch"] == torch.__version__


def test_it_is_strict_json_and_safetensors(saved):
    found = members(saved)
    assert list(found) == ["header.json", "records.json", "arrays.safetensors"]
    assert json.loads(found["header.json"]) == {"format": "precaudit trace", "version": 3}
    assert json.loads(found["records.json"], parse_constant=pytest.fail)["steps"]


def holds(loaded, stored):
    """Whether everything that was stored is there, beside any newer fields."""
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(loaded, stored, strict=True))
    return loaded == stored


def test_a_file_of_format_1_opens_whole_and_compares():
    """Saved from `released_program(torch.bfloat16)`. It must never be regenerated."""
    old = load(RELEASED / "format-1.precaudit")
    stored = json.loads(members(RELEASED / "format-1.precaudit")["records.json"])
    assert (len(old.ops), len(old.record.nodes)) == (len(stored["ops"]), len(stored["nodes"]))
    assert holds(plain(old.ops), stored["ops"]) and holds(plain(old.record.nodes), stored["nodes"])
    assert (compare(old, released_program(None)).verdict, len(old.steps)) == ("reduced_precision", 2)
    assert compare(old, released_program(None, torch.nn.Hardtanh())).origin.module == "act"


def released_program(dtype, act=None):
    """Without random numbers, which a later torch may draw differently."""
    model = net(norm=True, act=act)
    for i, parameter in enumerate(model.parameters()):
        parameter.data = ((torch.arange(parameter.numel()) * 37 + i) % 101 - 50).view(parameter.shape) / 128
    batch = (torch.arange(8 * 24) ** 2 % 67 - 33).view(8, 24) / 32, torch.arange(8) % 7
    return traced_fit(model, batch, steps=2, dtype=dtype)


def test_the_size_does_not_grow_with_the_parameters(tmp_path):
    for width in (64, 1024):
        model, x = torch.nn.Linear(width, width), torch.randn(4, width)
        traced_fit(model, (x, torch.zeros(4).long())).save(tmp_path / str(width))
    assert os.path.getsize(tmp_path / "1024") < 2 * os.path.getsize(tmp_path / "64") < 200_000


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    target, run = tmp_path / "old.precaudit", load(saved)
    target.write_bytes(saved.read_bytes())

    with pytest.raises(TraceFileError, match="folder"):
        run.save(tmp_path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TraceFileError, match="No space left"):
        run.save(target)
    monkeypatch.setitem(file.LIMITS, file.RECORDS, 10)
    with pytest.raises(TraceFileError, match="the limit is"):
        run.save(target)
    assert [path.name for path in tmp_path.iterdir()] == [
        target.name
    ] and target.read_bytes() == saved.read_bytes()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_foreign_files_are_refused_and_never_run(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    torch.save(Touch(tmp_path / "ran"), tmp_path / "checkpoint")
    (tmp_path / "empty").touch()
    for name in ("pickle", "checkpoint", "empty"):
        with pytest.raises(TraceFileError, match="not a precaudit trace"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(TraceFileError, match="no such file"):
        load(tmp_path / "absent")
    with pytest.raises(TraceFileError, match="the folder has no"):
        compare(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"header.json": '{"format": "precaudit trace", "version": 4}'}, "version 4 is newer.*upgrade"),
        ({"header.json": "[]"}, "not a precaudit trace"),
        ({"header.json": " " * 5000}, "over the limit"),
        ({"records.json": None}, "no records.json"),
        ({"records.json": "[" * 100_000}, "damaged"),
        ({"records.json": "{}"}, "damaged"),
        ({"arrays.safetensors": b"\xff" * 64}, "damaged"),
    ],
)
def test_malformed_members(saved, tmp_path, changes, said):
    with pytest.raises(TraceFileError, match=said):
        load(rewritten(saved, tmp_path / "bad", changes))


def test_a_file_that_unpacks_to_too_much(saved, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members(saved) | {"records.json": b" " * (8 << 20)}).items():
            archive.writestr(name, content)
    with pytest.raises(TraceFileError, match="500 times"):
        load(tmp_path / "bomb")


def usable_or_refused(path, original):
    """Whatever loads can be reported and compared, within a cap on memory."""
    tracemalloc.start()
    try:
        run = load(path)
        assert str(run) and json.dumps(run.to_dict(), allow_nan=False)
        assert str(compare(original, run)) and str(compare(run, original))
    except precaudit.PrecauditError as error:
        assert str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 << 20


FUZZ = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)), deadline=20_000)


@FUZZ
@given(st.data())
def test_damaged_bytes(saved, drawn):
    content = bytearray(saved.read_bytes())
    near_the_index = st.integers(len(content) - 260, len(content) - 1)
    for position in drawn.draw(st.lists(near_the_index | st.integers(0, len(content) - 1), max_size=3)):
        content[position] = drawn.draw(st.integers(0, 255))
    target = saved.with_name("damaged")
    target.write_bytes(content[: drawn.draw(st.none() | st.integers(0, len(content)))])
    usable_or_refused(target, load(saved))


ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**62,
    10**400,
    1e308,
    -1e308,
    1e-320,
    "NaN",
    "-Infinity",
    "",
    "x",
    [],
    [0],
    [-1, 2**40],
    {},
]


@FUZZ
@given(st.integers(0, 2**32))
def test_odd_records(saved, seed):
    rng, records = random.Random(seed), json.loads(members(saved)["records.json"])
    for _ in range(rng.choice([1, 1, 2, 6])):
        parent, key = records, rng.choice(["ops", "nodes", "observations", "values", "steps", *records])
        while isinstance(parent[key], (dict, list)) and parent[key] and rng.random() < 0.93:
            parent = parent[key]
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        parent[key] = copy.copy(rng.choice(ODD))
    usable_or_refused(
        rewritten(saved, saved.with_name("odd"), {"records.json": json.dumps(records)}), load(saved)
    )


def test_reading_needs_no_torch(saved):
    code = (
        f"import precaudit, sys; print(precaudit.compare(*[{str(saved)!r}] * 2).verdict, 'torch' in "
        "sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "identical False\n"
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_of_a_later_format_opens_whole_and_compares(version):
    """Saved from `released_program(torch.bfloat16)`. It must never be regenerated."""
    old = load(RELEASED / f"format-{version}.precaudit")
    stored = json.loads(members(RELEASED / f"format-{version}.precaudit")["records.json"])
    assert holds(plain(old.ops), stored["ops"]) and holds(plain(old.record.nodes), stored["nodes"])
    assert (compare(old, released_program(None)).verdict, len(old.steps)) == ("reduced_precision", 2)
    assert compare(old, released_program(None, torch.nn.Hardtanh())).origin.module == "act"
