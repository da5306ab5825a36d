"""What says nothing about the mathematics never turns one confident verdict into another."""

import json
import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, net
from compare_kit import BF16, Apply
from corpus import SPELLINGS, spelled, uniform

import precaudit
from benchmarks.verdicts.pairs import case_for
from precaudit import compare


def confident(*comparisons):
    return {str(diff.verdict) for diff in comparisons} - {"undetermined"}


@pytest.mark.parametrize("seed", [*range(0, 30, 5), 24, 25, 64, 65])
def test_swapping_the_runs(seed):
    case = case_for(seed)
    a, b = case.program("a").traced(), case.program("b").traced()
    assert len(confident(compare(a, b), compare(b, a))) <= 1


@pytest.mark.parametrize("seed", range(8))
def test_respelling_what_python_computes(seed):
    rng = random.Random(seed)
    dtypes = torch.float32, rng.choice([BF16, torch.float16])
    factor = rng.choice([1.0, 1 + 10 ** rng.uniform(-4, -1)])
    ours = [spelled(spelling, dtypes[0]) for spelling in rng.sample(SPELLINGS, 3)]
    theirs = [spelled(spelling, dtypes[1], factor) for spelling in SPELLINGS]
    truth = "reduced_precision" if factor == 1 else "different_math"
    found = [diff for a in ours for b in theirs for diff in (compare(a, b), compare(b, a))]
    assert confident(*found) <= {truth}


class Best:
    lowest = math.inf

    def note(self, loss):
        if loss < self.lowest:
            self.lowest = loss


LOGS = (
    lambda logits, loss: print(f"{loss:.3f}"),
    lambda logits, loss: logging.getLogger("run").info("%s", loss.item() - 1),
    lambda logits, loss: json.dumps({"logits": logits[0].tolist()}),
    lambda logits, loss: logits.numpy().std(),
    lambda logits, loss: Best().note(loss.item()),
    lambda logits, loss: logits[logits > 0.1].mean().item(),
    lambda logits, loss: (logits.argmax(1) == 0).sum().item(),
    lambda logits, loss: logits.half().norm().item(),
    lambda logits, loss: torch.tensor(loss.item()) * uniform(3),
)


def logging_run(log, dtype=None, parts=1, gain=1.0, rate=0.05, second_batch=3):
    model = net(act=Apply(lambda h: h.tanh() * gain))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    batches = data(), data(seed=second_batch)
    with precaudit.trace(model, quiet=True) as run:
        for x, y in batches:
            optimizer.zero_grad()
            for rows, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
                with autocast(dtype):
                    logits = model(rows).float()
                loss = F.cross_entropy(logits, labels)
                log(logits.detach(), loss.detach())
                (loss / parts).backward()
            optimizer.step()
    return run


@pytest.mark.parametrize(
    ("changes", "truth"),
    [
        ({"parts": 2}, "reduction_order"),
        ({"dtype": BF16}, "reduced_precision"),
        ({"dtype": BF16, "gain": 1.001}, "different_math"),
        ({"dtype": BF16, "rate": 0.0501}, "different_math"),
        ({"dtype": BF16, "second_batch": 4}, "different_inputs"),
    ],
)
def test_adding_a_log_line(changes, truth):
    def silent(logits, loss):
        pass

    plain = logging_run(silent)
    assert compare(plain, logging_run(silent, **changes)).verdict == truth
    for log in LOGS:
        theirs = logging_run(log, **changes)
        assert confident(compare(plain, theirs), compare(logging_run(log), theirs)) <= {truth}
