"""In a steered trace the shadow makes every choice, so it is the program in fp64."""

import pytest
import torch
from common import traced_call
from compare_kit import BF16

import precaudit
from precaudit import UsageError
from precaudit.records.values import Kind

X = torch.rand(40, 50, generator=torch.Generator().manual_seed(0))


def drawn(x):
    torch.manual_seed(0)
    return torch.multinomial((x * 3).softmax(1), 40)


CHOICES = {
    "item": lambda x: x.mean().item(),
    "float": lambda x: float(x.sum()),
    "int": lambda x: int(x.sum() * 100),
    "tolist": lambda x: (x / 3)[:2, :3].tolist(),
    "bool": lambda x: bool(x[0, 0] * 1.001 > x[0, 0]),
    "equal": lambda x: torch.equal(x * 1.001, x),
    "allclose": lambda x: torch.allclose(x / 3 * 3, x, rtol=1e-9),
    "comparison": lambda x: x > 0.7001,
    "argmax": lambda x: (x + 8).argmax(1),
    "topk": lambda x: (x + 8).topk(3).indices,
    "cast": lambda x: (x * 1000).long(),
    "nonzero": lambda x: ((x + 64) - 64).nonzero(),
    "unique": lambda x: x.unique(return_counts=True)[1],
    "mask": lambda x: len(x[x > 0.7001]),
    "multinomial": drawn,
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_choice_is_that_of_fp64(name, device):
    choose, x = CHOICES[name], X.to(device)

    def plain(value):
        return value.tolist() if isinstance(value, torch.Tensor) else value

    with precaudit.trace(quiet=True, steer=True) as run:
        steered = choose(x.to(BF16))
    assert plain(steered) == plain(choose(x.double())) != plain(choose(x.to(BF16)))
    assert not run.unaudited and not any(node.taint for node in run.record.nodes.values())
    assert not [finding for finding in run.findings if finding.kind == "inaccurate_op"]


def test_an_array_is_the_rounded_shadow_and_still_shares_its_tensors_memory():
    with precaudit.trace(quiet=True, steer=True) as run:
        y = (X.to(BF16) / 3).float()
        array = y.numpy()
        first = array.copy()
        y.add_(X.to(BF16))
    assert (first == (X.double() / 3).float().numpy()).all()
    assert (array == (X.double() / 3 + X.double()).float().numpy()).all()
    assert not run.unaudited


@pytest.mark.parametrize("make", [lambda d: torch.tensor(d, dtype=BF16), lambda d: X.to(BF16).new_tensor(d)])
def test_a_tensor_made_of_numbers_keeps_them_in_its_shadow(make):
    with precaudit.trace(quiet=True, steer=True) as run:
        shadows = run.shadow(make(0.1)), run.shadow(make([[0.1, 0.2]]))
    assert [shadow.tolist() for shadow in shadows] == [0.1, [[0.1, 0.2]]]


def test_noise_of_fp64_tips_no_whole_number():
    with precaudit.trace(quiet=True, steer=True):
        assert int(torch.full((10,), 0.1).cumsum(0)[-1]) == 1


def test_a_draw_refuses_bad_weights_as_it_does_without_a_trace():
    with pytest.raises(RuntimeError, match="probability"), precaudit.trace(quiet=True, steer=True):
        torch.multinomial(-X / 3, 1)


def test_a_faulty_choice_is_found_before_it_is_replaced():
    @torch.library.custom_op("steering::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x > (0.5 if x.dtype == torch.float64 else 0.6)

    run = traced_call(lambda: X * positive(X / 1.5), steer=True)
    assert any(node.wrong_choices for node in run.record.nodes.values())


def test_a_compiled_graph_is_held_against_a_reference_that_is_not_steered():
    compiled = torch.compile(
        lambda x: ((x + 8).argmax(1), x * torch.tensor(0.1)), backend="aot_eager", fullgraph=True
    )
    with precaudit.trace(quiet=True, steer=True) as run:
        chosen = compiled(X.to(BF16))[0].tolist()
    assert chosen == X.argmax(1).tolist() and not [f for f in run.findings if f.severity == "error"]


def test_it_is_saved_as_steered(tmp_path):
    run = traced_call(lambda: X * X.to(BF16).mean().item(), steer=True)
    run.save(tmp_path / "run")
    loaded = precaudit.load(tmp_path / "run")
    assert loaded.record.steered and "steered" in str(loaded)
    assert not next(seen.taint for seen in loaded.record.observations if seen.kind is Kind.WATCHED)


def test_it_needs_shadows():
    with pytest.raises(UsageError, match="own_only"), precaudit.trace(steer=True, own_only=True):
        pass
