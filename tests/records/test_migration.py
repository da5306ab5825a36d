"""What a trace of format 1 lacks is derived from its nodes, and what cannot be derived is not assumed."""

import json
import zipfile

import torch
from common import data, net, traced_call, traced_fit

from precaudit import compare, load

SINCE_FORMAT_2 = {
    *("taint", "read", "returned", "ties", "wrong_choices", "largest", "remeasured", "unexplained"),
    *("working_format", "estimate", "pattern", "inside", "narrow_accumulation", "positions", "kept"),
    *("real_waves", "shadow_waves", "mass", "mesh", "transfers", "jump", "swallowed"),
}


def as_format_1(run, path):
    run.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    records = json.loads(
        members["records.json"], object_hook=lambda x: {k: x[k] for k in x if k not in SINCE_FORMAT_2}
    )
    members["records.json"] = json.dumps(records)
    members["header.json"] = json.dumps({"format": "precaudit trace", "version": 1})
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return load(path)


def test_taint_is_derived(tmp_path):
    x = data()[0]
    run = traced_call(lambda: x[x.bfloat16() > 0.3].view(torch.int32).float().sum())
    taints = [node.taint for node in as_format_1(run, tmp_path / "old").record.nodes.values()]
    assert any(taints) and taints == [node.taint for node in run.record.nodes.values()]


def test_a_narrow_accumulator_is_attributed(tmp_path):
    def run(dtype):
        return traced_fit(net(act=torch.nn.LayerNorm(net().up.out_features)), data(4096), dtype=dtype)

    assert compare(run(None), as_format_1(run(torch.bfloat16), tmp_path / "old")).precision_share > 0.9


def test_a_number_that_was_read_may_have_come_back(tmp_path):
    x = torch.rand(100_000, generator=torch.Generator().manual_seed(0))
    runs = [
        as_format_1(traced_call(lambda t=t: x / (1e-6 + x.to(t).norm().item())), tmp_path / str(t))
        for t in (torch.float32, torch.float16)
    ]
    diff = compare(*runs)
    assert (diff.verdict, diff.rerun) == ("undetermined", "steered")


@torch.library.custom_op("migration::double", mutates_args=())
def double(x: torch.Tensor, faulty: bool) -> torch.Tensor:
    out = x * 2
    out[77_777] += faulty and x.dtype != torch.float64
    return out


def test_an_error_that_no_sample_explains_is_not_called_rounding(tmp_path):
    """Format 1 measured only samples, as a GPU does now. So the record of the faulty op is left out."""
    x = torch.rand(100_000, generator=torch.Generator().manual_seed(0))
    runs = [traced_call(lambda faulty=faulty: double(x, faulty) / 3) for faulty in (False, True)]
    runs[1].record.ops[0] = runs[0].record.ops[0]
    diff = compare(runs[0], as_format_1(runs[1], tmp_path / "old"))
    assert diff.verdict == "undetermined" and "exhaustive=True" in diff.remedy
