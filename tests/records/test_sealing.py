"""A saved trace holds none of the user's data, and runs still line up by what is left."""

import json
import re
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import data, net, traced_fit
from compare_kit import ROUNDING
from torch import nn

import precaudit
from precaudit import UsageError, compare, load
from precaudit.capture.measure import ledger
from precaudit.capture.record import builder
from precaudit.numerics import digests, sketch
from precaudit.records import file

VOCABULARY = 50_000
SECRET = "-".join(("not", "for", "sharing"))
EQUIVALENT = ("identical", *ROUNDING)


def ids_of(*shape, seed=0):
    return torch.randint(10_000, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def stored(run, path):
    """Every number and every text in the saved file."""
    run.save(path)
    with zipfile.ZipFile(path) as archive:
        text, arrays = archive.read(file.RECORDS).decode(), archive.read(file.ARRAYS)
    numbers = np.frombuffer(arrays[8 + int.from_bytes(arrays[:8], "little") :], np.float64).tolist()
    json.loads(
        text, parse_int=lambda x: numbers.append(int(x)), parse_float=lambda x: numbers.append(float(x))
    )
    return np.array(numbers, dtype=np.float64), text


def holds_any(numbers, values):
    values = np.unique(values.cpu().double().numpy())
    return bool(np.isclose(numbers[:, None], values, rtol=1e-12, atol=0).any())


class Model(nn.Module):
    def __init__(self, act=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.act = nn.Embedding(VOCABULARY, 4), nn.Linear(4, 3), act

    def forward(self, ids, attention_mask=None, labels=None):
        return self.head(self.act(self.table(ids)))


def train(model, ids, **given):
    losses = model(ids, **given).square().sum(-1)
    (losses * given.get("attention_mask", ids > 0)).sum().backward()


def decode(model, ids):
    with torch.no_grad():
        model(ids)
        for column in range(3):
            token = (
                F.one_hot(ids[0, column], VOCABULARY).float().mul(model.head.bias[0].abs()).argmax().item()
            )
            model(torch.tensor([[token]], device=ids.device))
            model(torch.full((1, 1), token, device=ids.device))


USES = {
    "training": train,
    "with labels": lambda model, ids: train(model, ids, labels=ids.roll(1, 1), attention_mask=ids > 0),
    "inference": lambda model, ids: model(ids),
    "a slice": lambda model, ids: model(ids[:, 1:].int()),
    "flat": lambda model, ids: model(ids.view(-1)),
    "no model": lambda model, ids: F.embedding(ids, model.table.weight),
    "watched": lambda model, ids: precaudit.watch("ids", [ids, ids.T.contiguous(), ids[0].float(), ids + 0]),
    "decoding": decode,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("shape", [(2, 5), (3, 100)])
def test_no_token_id(use, shape, device, tmp_path):
    model, ids = Model().to(device), ids_of(*shape).to(device)
    with precaudit.trace(model, quiet=True) as run:
        USES[use](model, ids)
    assert not holds_any(stored(run, tmp_path / "run")[0], ids)


ADDRESSED = {
    "cross entropy": lambda logits, ids: F.cross_entropy(logits, ids),
    "gather": lambda logits, ids: logits.log_softmax(1).gather(1, ids[:, None]).mean(),
    "indexing": lambda logits, ids: logits.softmax(1)[torch.arange(len(ids)), ids].mean(),
    "one-hot": lambda logits, ids: (logits * F.one_hot(ids, VOCABULARY) / 3).sum(),
}


@pytest.mark.parametrize("loss", ADDRESSED)
def test_no_token_as_the_index_of_a_worst_element(loss, tmp_path):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(VOCABULARY, 2), nn.Linear(2, VOCABULARY)), ids_of(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with precaudit.trace(model, quiet=True, exhaustive=True) as run:
        ADDRESSED[loss](model(ids[0]), ids[1]).backward()
        optimizer.step()
    assert holds_any(np.array([i for op in run.ops for i in op.own.worst_index]), ids)
    assert not any(op["own"]["worst_index"] for op in run.to_dict()["ops"])
    assert not holds_any(stored(run, tmp_path / "run")[0], ids)


def test_a_wrong_kernel_keeps_the_index_of_its_worst_element(tmp_path):
    with precaudit.trace(quiet=True) as run:
        doubled(torch.randn(500))
    run.save(tmp_path / "run")
    assert run.ops[-1].own.worst_index and load(tmp_path / "run").ops[-1] == run.ops[-1]


def by_index(out, labels):
    scores = out * torch.linspace(0, 1, VOCABULARY)
    return sum(scores.log_softmax(1)[i, label] for i, label in enumerate(labels))


def by_slice(out, labels):
    scores = out * torch.linspace(0, 1, VOCABULARY)
    return sum(scores[i, label : label + 1].sum() for i, label in enumerate(labels))


def as_operand(out, labels):
    return sum((out[i] - label).square().sum() for i, label in enumerate(labels))


def as_divisor(out, labels):
    return sum((out[i] / label).sum() for i, label in enumerate(labels))


def as_tensor(out, labels):
    return sum((out[i] - torch.tensor(label)).square().sum() for i, label in enumerate(labels))


READS = {
    "elements": lambda labels: lambda: labels,
    "item": lambda labels: lambda: [label.item() for label in labels],
    "tolist": lambda labels: lambda: labels.tolist(),
    "a copy": lambda labels: lambda: labels.clone().tolist(),
    "numpy": lambda labels: lambda: labels.numpy().tolist(),
    "before the trace": lambda labels: labels.tolist().copy,
}
LABELS, TARGETS = ids_of(4), ids_of(4) / 7
AS_NUMBERS = [
    *((by_index, read, LABELS) for read in READS),
    *((as_operand, read, TARGETS) for read in READS),
    (by_slice, "tolist", LABELS),
    (as_operand, "item", LABELS),
    (as_divisor, "tolist", TARGETS),
    (as_tensor, "item", TARGETS),
    (as_tensor, "before the trace", TARGETS),
]


def with_labels(loss, read, labels, *, eps=1e-5, lr=0.1, steps=1, **options):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.LayerNorm(3, eps), nn.Linear(3, 1)), torch.randn(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    batches = [READS[read](labels + step) for step in range(steps)]
    with precaudit.trace(model, quiet=True, **options) as run:
        for batch in batches:
            loss(model(x), batch()).backward()
            optimizer.step()
    return run


@pytest.mark.parametrize(("loss", "read", "labels"), AS_NUMBERS)
def test_no_label_that_python_hands_to_an_op(loss, read, labels, tmp_path):
    run, other = with_labels(loss, read, labels), labels.clone()
    other[2] += 1000
    assert not holds_any(stored(run, tmp_path / "run")[0], labels)
    assert compare(run, with_labels(loss, read, labels)).verdict == "identical"
    diff = compare(run, with_labels(loss, read, other))
    assert diff.verdict in ("different_inputs", "undetermined")
    said = json.dumps(diff.to_dict())
    assert not any(re.search(rf"(?<![\d.]){str(label.item())[:6]}", said) for label in (labels[2], other[2]))


def test_no_label_in_the_steps_that_are_summarised(tmp_path):
    run = with_labels(as_operand, "item", LABELS, lr=1e-3, steps=4, detailed_steps=1)
    labels = torch.cat([LABELS + step for step in range(4)])
    assert run.steps[-1].summarised and not holds_any(stored(run, tmp_path / "run")[0], labels)


def test_a_label_that_python_computes_with_is_no_other_mathematics():
    def loss(out, labels):
        return as_operand(out, [label / 3 for label in labels])

    diff = compare(with_labels(loss, "tolist", LABELS), with_labels(loss, "tolist", LABELS + 1))
    assert diff.verdict == "undetermined" and "Python reads it" in diff.difference


@pytest.mark.parametrize(
    ("setting", "said"), [({"eps": 1e-3}, "eps=1e-05"), ({"lr": 0.2}, "against 0.2 in b")]
)
@pytest.mark.parametrize(("loss", "labels"), [(by_index, LABELS), (as_operand, TARGETS)])
def test_settings_are_named_beside_hidden_labels(setting, said, loss, labels):
    diff = compare(with_labels(loss, "tolist", labels), with_labels(loss, "tolist", labels, **setting))
    assert diff.verdict == "different_math" and said in diff.difference


def test_a_literal_that_equals_a_logged_label_is_named():
    def traced(factor):
        model, labels = Supervised(3, 1), torch.tensor([2, 3, 4, 5])
        nn.init.ones_(model.weight), nn.init.ones_(model.bias)
        with precaudit.trace(model, quiet=True) as run:
            loss = model(torch.ones(4, 3), labels).pow(0.5).add(factor).log()
            labels.tolist()
            loss.backward()
        return run

    diff = compare(traced(2), traced(3))
    assert diff.verdict == "different_math" and "other=2 in a against 3 in b" in str(diff)


class Bank(nn.Linear):
    def __init__(self, keep, dtype):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.keep = keep
        self.register_buffer("bank", torch.zeros(6, 4, dtype=dtype))

    def forward(self, x):
        self.keep(self, x)
        return super().forward(x.float())


KEEPING = {
    "copied": lambda model, x: model.bank.copy_(x),
    "in part": lambda model, x: model.bank[2:4].copy_(x[:2]),
    "by index": lambda model, x: model.bank.index_copy_(0, torch.tensor([1, 3]), x[:2].to(model.bank)),
    "queued": lambda model, x: setattr(model, "bank", torch.cat([model.bank[3:], x[:3].to(model.bank)])),
    "assigned": lambda model, x: setattr(model, "bank", x),
}


@pytest.mark.parametrize("keep", KEEPING)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16])
def test_no_data_that_a_buffer_keeps(keep, dtype, saved, tmp_path):
    def traced(x):
        model = Bank(KEEPING[keep], dtype)
        model(x.flip(0))  # so that it starts with data too
        with precaudit.trace(model, quiet=True) as run:
            model(x).sum().backward()
            precaudit.watch("bank", model.bank.clone())
        return run

    x = ids_of(6, 4) if dtype is torch.int64 else ids_of(6, 4) / 7
    run = saved(lambda: traced(x))
    numbers, _ = stored(run, tmp_path / "run")
    assert not holds_any(numbers, x) and not holds_any(numbers, x.to(dtype))
    assert compare(run, traced(x)).verdict == "identical"
    assert compare(run, traced(x + 64)).verdict == "different_inputs"


def test_a_buffer_of_results_is_still_compared_by_its_values():
    model = nn.BatchNorm1d(4)
    with precaudit.trace(model, quiet=True) as run:
        model(torch.randn(8, 4))
    assert not any(seen.value.sealed for seen in run.record.observations if seen.kind in ("start", "buffer"))


@pytest.mark.parametrize("mask", [False, True])
def test_no_token_of_a_training_step_can_be_looked_up(mask, tmp_path):
    model, ids = Model(), ids_of(3, 20)
    with precaudit.trace(model, quiet=True) as run:
        train(model, ids, labels=ids, **({"attention_mask": ids > 0} if mask else {}))
    dictionary = digests.of_tokens(np.arange(VOCABULARY, dtype=np.float64))
    assert not np.isin(stored(run, tmp_path / "run")[0], dictionary).any()


class Supervised(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x.flatten(1))[:, 0] - y).square().mean()


@pytest.mark.parametrize("features", [1, 2, 4])
@pytest.mark.parametrize("rows", [8, 300])
def test_no_row_of_a_batch_with_few_features(features, rows, tmp_path):
    model, x, y = Supervised(features, 1), torch.randn(rows, features), torch.randn(rows)
    with precaudit.trace(model, quiet=True) as run:
        model(x, y).backward()
    numbers, _ = stored(run, tmp_path / "run")
    for given in (x.double(), y.double()[:, None]):
        assert not holds_any(numbers, given) and not holds_any(numbers, sketch.row_sketches(given, 4))
    assert all(
        seen.value.real.size <= 4 for seen in run.record.observations if seen.kind in ("input", "source")
    )


def test_equal_labels_have_other_digests():
    model = Supervised(3, 1)
    with precaudit.trace(model, quiet=True) as run:
        model(torch.randn(8, 3), torch.ones(8, dtype=torch.int64))
    (labels,) = (seen.value for seen in run.record.observations if seen.name == "y")
    assert len(np.unique(labels.shadow_rows[:, 0])) == 8


def test_an_incident_holds_nothing_by_row_or_by_token(tmp_path):
    model, ids = Model(lambda x: (x * 1e5).exp()), ids_of(2, 30)
    with precaudit.guard(model, folder=tmp_path, quiet=True) as guard:
        model(ids).sum()  # a loop that sees a NaN may skip backward
    incident = load(guard.files[0])
    assert incident.findings[0].kind == "overflow" and not holds_any(
        stored(incident, tmp_path / "again")[0], ids
    )
    for seen in incident.record.observations:
        assert seen.value.positions is seen.value.shadow_rows is seen.value.shadow_positions is None


@pytest.fixture(params=["format 3", "format 2"])
def saved(request, tmp_path, monkeypatch):
    """Traces a function and opens the trace from a file, which in format 2 holds the data itself."""

    def through_a_file(trace):
        with monkeypatch.context() as patch:
            if request.param == "format 2":
                patch.setattr(builder, "sealed", lambda observations, nodes, steps: (observations, nodes))
                patch.setattr(file, "VERSION", 2)
            trace().save(tmp_path / "saved")
        return load(tmp_path / "saved")

    return through_a_file


@pytest.mark.parametrize("rows", [4, 64])
def test_rows_line_up_however_they_are_ordered_and_cut(rows, saved):
    x, y = data(rows)
    order = torch.randperm(rows)
    old = saved(lambda: traced_fit(net(), (x, y)))
    assert compare(old, traced_fit(net(), (x, y))).verdict == "identical"
    assert compare(old, traced_fit(net(), (x[order], y[order]), parts=2)).verdict == "reduction_order"
    assert compare(old, traced_fit(net(act=nn.ReLU()), (x[order], y[order]), parts=2)).origin.module == "act"
    nudged = x.clone()
    nudged[1, 2] = nudged[1, 2].nextafter(torch.tensor(9.0))
    for other in ((nudged, y), (x, y.roll(1)), (x[order], y)):
        assert compare(old, traced_fit(net(), other)).verdict == "different_inputs"


@pytest.mark.parametrize("rows", [2, 64])
def test_inputs_that_differ_only_by_their_rounding_are_said_to(rows, saved):
    x, y = data(rows)
    diff = compare(saved(lambda: traced_fit(net(), (x, y))), traced_fit(net(), (x / 3 * 3, y)))
    assert diff.verdict == "different_inputs" and "as rounding in their preparation" in diff.summary


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("act", [torch.tanh, torch.sin])
def test_tokens_line_up_under_other_padding(mask, act, saved):
    def traced(pads, act):
        model, ids = Model(act), F.pad(ids_of(3, 9), (0, pads))
        with precaudit.trace(model, quiet=True) as run:
            train(model, ids, **({"attention_mask": (ids > 0).long()} if mask else {}))
        return run

    diff = compare(saved(lambda: traced(0, torch.tanh)), traced(4, act))
    assert diff.verdict in (EQUIVALENT if act is torch.tanh else ("different_math",))
    assert any(value.kind == "output" for value in diff.values)


@pytest.mark.parametrize("size", [6, 600])
@pytest.mark.parametrize(("factor", "verdicts"), [(1, EQUIVALENT), (2, ("different_math",))])
def test_a_result_that_is_data_in_one_run_only(size, factor, verdicts, saved):
    x = torch.randn(size)

    def traced(work):
        with precaudit.trace(quiet=True) as run:
            precaudit.watch("y", work())
        return run

    assert (
        compare(saved(lambda: traced(lambda: x.flip(0))), traced(lambda: x.flip(0) * factor)).verdict
        in verdicts
    )


@torch.library.custom_op("sealing::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * (2 if x.dtype == torch.float64 else 2.1)


@pytest.mark.parametrize(
    ("options", "kept"), [({}, False), ({"keep_inputs": "elsewhere.py:1"}, False), ({"keep_mb": 1}, True)]
)
def test_a_kernels_inputs_are_saved_only_if_asked_for(options, kept, tmp_path):
    x = torch.randn(500)
    with precaudit.trace(quiet=True, **options) as run:
        doubled(x)
    run.save(tmp_path / "run")
    assert (x.numpy().tobytes() in (tmp_path / "run").read_bytes()) == kept
    (finding,) = load(tmp_path / "run").findings
    assert finding.has_reproducer == kept
    if not options:
        assert run.findings[0].has_reproducer
        with pytest.raises(UsageError, match="keep_mb=64"):
            finding.write_reproducer(tmp_path / "repro.py")


def fail(*_):
    raise ValueError(f"401 for ?key={SECRET}")


def ended_by(kind):
    with suppress(kind), precaudit.trace(quiet=True) as run:
        precaudit.watch("y", torch.ones(2) / 3)
        raise kind(SECRET)
    return run


def with_a_failing_reference():
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    precaudit.register_rule(Kernel)(fail)
    with precaudit.trace(quiet=True) as run:
        Kernel.apply(torch.ones(2) / 3)
    return run


def with_a_failing_replay():
    model = nn.Linear(2, 1)
    with precaudit.guard(model, folder=None, quiet=True) as guard:
        loss = model(torch.ones(2)).sum() / 0
        model.register_forward_hook(fail)
        loss.backward()
    return guard.incidents[0]


def with_a_failing_mode():
    model = nn.Linear(2, 1)
    model.register_forward_hook(lambda module, args, out: fail() if out.dtype is torch.bfloat16 else None)
    return precaudit.sweep(model, torch.ones(2), modes=["bf16"])


FAILURES = [
    (lambda: ended_by(ValueError), "ValueError"),
    (lambda: ended_by(UsageError), "UsageError"),
    (lambda: compare(ended_by(KeyError), ended_by(KeyError)), "KeyError"),
    (with_a_failing_reference, "ValueError"),
    (with_a_failing_replay, "ValueError"),
    (with_a_failing_mode, "ValueError"),
]


@pytest.mark.parametrize(("make", "kind"), FAILURES)
def test_no_text_of_an_exception(make, kind, tmp_path):
    result = make()
    texts = [repr(result)]
    for suffix in ("md", "html", "json"):
        result.write_report(tmp_path / f"report.{suffix}")
        texts.append((tmp_path / f"report.{suffix}").read_text())
    if isinstance(result, precaudit.Trace):
        texts.append(stored(result, tmp_path / "run")[1])
    assert kind in texts[1] and not any(SECRET in text for text in texts)


def test_the_texts_of_exceptions_in_an_older_file_are_dropped(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for module in (ledger, precaudit.capture.session):
            patch.setattr(module, "describe", lambda error: f"{type(error).__name__}: {error}")
        patch.setattr(file, "VERSION", 2)
        runs = [ended_by(ValueError), with_a_failing_reference()]
        assert all(SECRET in stored(run, tmp_path / str(i))[1] for i, run in enumerate(runs))
    assert load(tmp_path / "0").record.error == "ValueError"
    assert load(tmp_path / "1").unaudited[0].reason == "its reference failed (ValueError)"
