"""`check_parallel`, `SyncBatchNorm` and the five questions."""

import copy
import json
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import data, gap, loss_of, net, traced_call, traced_fit
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import precaudit
from precaudit import check_parallel
from precaudit.experiments.parallel import ranks
from precaudit.experiments.questions import demo, examples
from precaudit.nn import SyncBatchNorm, convert_sync_batchnorm

H100 = Path(__file__).parents[1] / "data" / "h100_vectors.safetensors"


@pytest.fixture(scope="module", autouse=True)
def kept_ranks():
    with ranks.keeping_ranks():
        yield


def on_two_ranks(job, *args):
    with ranks.started(2, "gloo", 300) as group:
        return group.run(partial(job, *args))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "data_parallel", "accumulate"])
@pytest.mark.parametrize("mode", [None, "bf16"])
def test_a_healthy_model_is_left_alone(strategy, mode, device):
    model, (x, y) = net().to(device), data()
    model.up.weight.grad = torch.ones_like(model.up.weight)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    batch = {
        "x": x.to(device),
        "more": {"y": y.to(device), "names": [str(i) for i in range(64)], "weight": 2.0},
    }

    def loss_fn(m, b):
        assert len(b["more"]["names"]) == len(b["x"])
        return b["more"]["weight"] * loss_of(m, (b["x"], b["more"]["y"]))

    diff = check_parallel(
        model, batch, loss_fn, strategy=strategy, mode=mode, steps=2, optimizer=lambda p: torch.optim.AdamW(p)
    )
    assert (diff.verdict, diff.basis, diff.skipped) == ("reduction_order", "shadows", ())
    assert {value.step for value in diff.values} == {0, 1}
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert model.up.weight.grad.eq(1).all() and model.down.weight.grad is None
    assert torch.equal(rng, torch.get_rng_state())


def test_plain_against_synchronised_batchnorm_on_the_same_ranks():
    def run(convert):
        shard = [t.chunk(2)[dist.get_rank()] for t in data()]
        return traced_fit(nn.parallel.DistributedDataParallel(convert(net(norm=True))), shard)

    with ranks.started(2, "gloo", 120) as group:
        runs = [group.run(partial(run, convert)) for convert in (lambda m: m, convert_sync_batchnorm)]
    assert {precaudit.compare(*pair).cause for pair in (runs, runs[::-1])} == {"per_shard_batch_statistics"}


def test_the_origin_in_a_lambda_keeps_its_file():
    diff = check_parallel(net(), data(padded=3), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    assert (diff.cause, diff.origin_run, diff.origin.file) == ("unequal_loss_weights", "b", __file__)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "data_parallel", "accumulate"])
def test_batchnorm_on_shards(strategy):
    diff = check_parallel(net(norm=True), data(), loss_of, strategy=strategy, steps=2)
    assert (diff.cause, diff.origin.module) == ("per_shard_batch_statistics", "norm")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("mode", [None, "bf16"])
def test_sync_batchnorm_removes_that(strategy, mode):
    diff = check_parallel(
        net(norm=True), data(), loss_of, strategy=strategy, steps=3, sync_batchnorm=True, mode=mode
    )
    assert diff.verdict == "reduction_order"
    assert any(value.name == "norm.running_var" and value.step == 2 for value in diff.values)


def test_uneven_shards_are_a_mean_of_means():
    assert check_parallel(net(), data(63), loss_of).cause == "unequal_loss_weights"
    assert check_parallel(net(), data(63), loss_of, strategy="data_parallel").verdict == "reduction_order"


def test_dropout_is_randomness():
    assert check_parallel(net(dropout=0.3), data(), loss_of).verdict == "different_randomness"


def test_an_unused_parameter():
    model = net()
    model.up.spare = nn.Parameter(torch.ones(3))
    assert check_parallel(model, data(), loss_of, steps=2).verdict == "reduction_order"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"strategy": "zero"}, "choose from ddp, fsdp"),
        ({"world_size": 0}, "positive integer"),
        ({"world_size": 65}, "64 rows"),
        ({"mode": "fp12"}, "bf16"),
        ({"strategy": "accumulate", "sync_batchnorm": True}, "needs real ranks"),
        ({"optimizer": torch.optim.SGD(net().parameters(), 0.1)}, "make an optimizer"),
    ],
)
def test_bad_arguments(options, said):
    with pytest.raises(precaudit.UsageError, match=said):
        check_parallel(net(), data(), loss_of, **options)


def failing(how, folder, model, batch):
    if dist.is_initialized():
        (folder / str(os.getpid())).touch()
        if dist.get_rank() == 1:
            {
                "raises": lambda: 1 / 0,
                "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hangs": lambda: time.sleep(600),
            }[how]()
    return loss_of(model, batch)


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raises", "rank 1 raised ZeroDivisionError"),
        ("dies", "rank 1 was killed by SIGKILL"),
        ("hangs", "(rank|ranks 0,) 1 did not"),  # on a busy machine, rank 0 is not done by then either
    ],
)
def test_a_failing_rank_is_named_and_none_is_left(how, said, tmp_path):
    with ranks.keeping_ranks(), pytest.raises(precaudit.RankError, match=said):
        check_parallel(net(), data(), partial(failing, how, tmp_path), timeout=8 if how == "hangs" else 300)
    for started in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(started.name), 0)


def recorded(name):
    with safe_open(H100, "pt") as file:
        sizes = json.loads(file.metadata()["index"])[name]["rank_batch_sizes"]
    tensors = load_file(H100).items()
    return sizes, {key.removeprefix(f"{name}."): value for key, value in tensors if key.startswith(name)}


def synchronised(case, sizes, dtype=torch.float32):
    rank, layer = dist.get_rank(), SyncBatchNorm(len(case["weight"]), dtype=dtype)
    layer.load_state_dict({name: case[name] for name in ("weight", "bias")}, strict=False)
    x = case["x"].split(sizes)[rank].to(dtype).requires_grad_()
    y = layer(x)
    y.backward(case["dy"].split(sizes)[rank].to(dtype))
    statistics = {name: getattr(layer, name) for name in ("running_mean", "running_var")}
    return {"y": y, "dx": x.grad, "dweight": layer.weight.grad, "dbias": layer.bias.grad, **statistics}


def against_the_h100(name):
    sizes, case = recorded(name)
    ours, true = synchronised(case, sizes), synchronised(case, sizes, torch.float64)
    for key, value in ours.items():
        h100_error = gap(case[f"sync{dist.get_rank()}.{key}"].double(), true[key])
        # The H100 is as near to our fp64 run as fp32 allows, except where two rows make gradients cancel.
        condition = (
            1 + (case["x"].mean((0, -1)).abs() / case["x"].std((0, -1))).max().item()
            if case["x"].dim() == 3
            else 1
        )
        assert h100_error < 64 * 2**-24 * condition or name == "bn_tiny", (key, h100_error)
        assert gap(value.double(), true[key]) < 16 * max(h100_error, 2**-24), key
    return traced_call(lambda: ours["y"])


@pytest.mark.parametrize("name", ["bn_tiny", "bn_even", "bn_uneven", "bn_offset"])
def test_sync_batchnorm_against_the_h100(name):
    assert len(on_two_ranks(against_the_h100, name)) == 2


def against_batchnorm(sizes):
    torch.manual_seed(0)
    case = {
        "x": torch.randn(7, 4, 5),
        "dy": torch.randn(7, 4, 5),
        "weight": torch.rand(4),
        "bias": torch.rand(4),
    }
    ours = synchronised(case, sizes, torch.float64)
    x, weight, bias = (case[name].double().requires_grad_() for name in ("x", "weight", "bias"))
    mean, var = torch.zeros(4).double(), torch.ones(4).double()
    y = F.batch_norm(x, mean, var, weight, bias, training=True)
    y.backward(case["dy"].double())
    for name in ("dweight", "dbias"):
        dist.all_reduce(ours[name])
    mine = {"y": y.split(sizes)[dist.get_rank()], "dx": x.grad.split(sizes)[dist.get_rank()]}
    true = {**mine, "dweight": weight.grad, "dbias": bias.grad, "running_mean": mean, "running_var": var}
    torch.testing.assert_close(ours, true, rtol=1e-12, atol=1e-13)
    return traced_call(lambda: y)


@pytest.mark.parametrize("sizes", [[4, 3], [6, 1], [7, 0], [0, 7]])
def test_sync_batchnorm_is_batchnorm_on_uneven_and_empty_shards(sizes):
    assert len(on_two_ranks(against_batchnorm, sizes)) == 2


def test_conversion_keeps_the_state_dict_and_the_results():
    plain, x = net(norm=True).eval(), data()[0]
    converted = convert_sync_batchnorm(copy.deepcopy(plain))
    assert isinstance(converted.norm, SyncBatchNorm) and not converted.norm.training
    nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).load_state_dict(converted.state_dict())
    assert torch.equal(converted(x), plain(x)) and torch.equal(converted.train()(x), plain.train()(x))
    with pytest.raises(precaudit.UsageError, match="48 channels"):
        converted.norm(x)


class Threaded(nn.DataParallel):
    """What DataParallel does on GPUs: replicas, each called in a thread of its own."""

    def forward(self, x):
        outputs = [None, None]

        def work(i, part):
            replica = self.module._replicate_for_data_parallel()
            for name, child in self.module.named_children():
                replica._modules[name] = twin = child._replicate_for_data_parallel()
                twin.__dict__.update(child._parameters)
            outputs[i] = replica(part)

        threads = [threading.Thread(target=work, args=item) for item in enumerate(x.chunk(2))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat(outputs)


def test_replicas_are_traced_in_their_threads():
    run = traced_fit(Threaded(net()), data(), steps=2)
    products = {(op.site.module, op.site.phase) for op in run.ops if op.site.op in ("aten.mm", "aten.addmm")}
    assert products == {(module, phase) for module in ("up", "down") for phase in ("forward", "backward")}
    assert not run.unaudited
    assert precaudit.compare(traced_fit(net(), data(), steps=2), run).verdict == "reduction_order"


@pytest.mark.cuda
def test_real_data_parallel():
    batch = [t.cuda() for t in data()]
    single, parallel = (
        traced_fit(wrap(net(norm=True).cuda()), batch)
        for wrap in (lambda m: m, partial(nn.DataParallel, device_ids=[0, 0]))
    )
    assert precaudit.compare(single, parallel).cause == "per_shard_batch_statistics"


@pytest.mark.cuda
def test_sync_batchnorm_on_cuda():
    diff = check_parallel(net(norm=True).cuda(), [t.cuda() for t in data()], loss_of, sync_batchnorm=True)
    assert (diff.verdict, diff.skipped) == ("reduction_order", ())


def answers(question, device):
    return [comparison for _, comparison, _ in question(device)]


def test_every_rank_prints_another_loss(device):
    (diff,) = answers(examples.rank_losses, device)
    assert diff.verdict == "reduction_order"
    assert "their mean agrees" in " ".join(diff.evidence) and "same bits on all 2 ranks" in " ".join(
        diff.evidence
    )


def test_parameters_after_one_step(device):
    scaled, amplified = answers(examples.parameters_after_one_step, device)
    assert scaled.cause == "gradient_scale" and "1/2 (the ratio of the world sizes)" in scaled.difference
    assert (amplified.verdict, amplified.amplifier.phase) == ("reduction_order", "optimizer")


def test_a_padded_language_model(device):
    data_parallel, ddp, remedied, clipped, disabled = answers(examples.padded_language_model, device)
    assert (ddp.cause, ddp.difference) == (
        "unequal_loss_weights",
        "a divisor of 63 in a against 44 and 19 in b",
    )
    assert data_parallel.verdict == remedied.verdict == "reduction_order"
    assert (clipped.cause, clipped.origin.module, clipped.origin.phase) == (
        "non_additive_backward",
        "clip",
        "backward",
    )
    assert disabled.verdict == "identical"


def test_data_parallel_against_one_gpu(device):
    (diff,) = answers(examples.data_parallel_against_one_gpu, device)
    assert (diff.cause, diff.origin.module) == ("per_shard_batch_statistics", "norm")
    assert "running_mean" in diff.difference


def test_sync_batchnorm_is_not_tf32(device):
    (diff,) = answers(examples.sync_batch_norm, device)
    assert (diff.verdict, diff.origin.module) == ("reduction_order", "norm")
    said = " ".join((*diff.evidence, diff.difference))
    assert all(
        words in said for words in ("used TF32", "whole numbers of ULPs", "is within it", "batch statistics")
    )


def test_the_demo_prints_question_and_answer(capsys):
    demo([4])
    assert (
        "differs from one GPU" in (printed := capsys.readouterr().out)
        and "per_shard_batch_statistics" in printed
    )
    with pytest.raises(precaudit.UsageError, match="no question 6"):
        demo([6])
