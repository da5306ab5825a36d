"""Every global change to torch is listed, is really made, and is taken back."""

import re
import signal
import tempfile
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from common import data, loss_of, net

import precaudit
from precaudit.capture.intercept import patches
from precaudit.experiments.script.follower import Follower
from precaudit.experiments.script.member import Member
from precaudit.experiments.script.plan import Plan
from precaudit.experiments.script.roster import Roster


@contextmanager
def following():
    with ExitStack() as stack:
        callbacks = {"keep": print, "began": print, "lock": threading.RLock()}
        Follower(steps=1, mode="bf16", from_launch=False, options={}, ends_script=True, **callbacks).install(
            stack
        )
        yield


@contextmanager
def member():
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        roster = Roster.create(Plan(path=f"{folder}/out"), folder)
        Member(roster, stack, alone=True).watch()
        yield


BLOCKS = {
    "trace": (patches.BY_A_TRACE, lambda: precaudit.trace(quiet=True)),
    "steered": (patches.BY_A_STEERED_TRACE, lambda: precaudit.trace(quiet=True, steer=True)),
    "precision": (patches.BY_PRECISION, lambda: precaudit.precision("bf16")),
    "windows": (patches.BY_WINDOWS, lambda: precaudit.trace(quiet=True, start=1)),
    "guard": (patches.BY_A_GUARD, lambda: precaudit.guard(net(), quiet=True)),
    "run": (patches.BY_THE_RUN_COMMAND, following),
    "member": (patches.BY_A_FOLLOWED_PROCESS, member),
}
EVERY = (*(patch for listed, _ in BLOCKS.values() for patch in listed), *patches.BY_EXPERIMENTS)


def state(listed=EVERY):
    return [patch.current() for patch in listed]


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_patch_is_made_and_removed(name, error):
    listed, block = BLOCKS[name]
    everything, before = state(), state(listed)
    with pytest.raises(error) if error else nullcontext(), block():
        inside = state(listed)
        if error:
            raise error
    assert [patch.name for patch, x, y in zip(listed, before, inside, strict=True) if x == y] == []
    assert state() == everything


@pytest.mark.parametrize(
    "experiment",
    [
        lambda *job: precaudit.sweep(*job, modes=["bf16"]),
        lambda *job: precaudit.budget(*job, mode="bf16", result="up"),
        lambda *job: precaudit.advise(*job, mode="bf16", max_rel=1e-3),
    ],
    ids=["sweep", "budget", "advise"],
)
def test_experiments_leave_nothing_behind(experiment):
    before = state()
    experiment(net(), data(), loss_of)
    assert state() == before


def test_a_trace_replaces_no_method_that_is_not_listed():
    owners = torch, torch.Tensor, torch.nn.Module, torch.autograd, torch.optim.Optimizer, torch._C.Future
    owners += torch._C, torch.cuda.nccl, torch.distributed.ProcessGroup, torch._C._aoti.AOTIModelPackageLoader
    owners += torch.nn.modules.module, torch.autograd.function._SingleLevelFunction, signal, torch._tensor_str
    with precaudit.trace(quiet=True):  # torch's lazy imports add names of their own
        pass
    before = [dict(vars(owner)) for owner in owners]
    with precaudit.trace(quiet=True):
        replaced = {
            patches.Method(owner, name)
            for owner, old in zip(owners, before, strict=True)
            for name, value in vars(owner).items()
            if old.get(name) is not value
        }
    with_cuda = {patch for patch in patches.BY_A_TRACE_WITH_CUDA if hasattr(patch.owner, patch.name)}
    assert replaced == with_cuda | {
        patch for patch in patches.BY_A_TRACE if isinstance(patch, patches.Method)
    }


def test_every_module_that_changes_a_global_is_named():
    changing = re.compile(
        r"register_(module|optimizer)_\w*hook\(|set_stance\(|Library\(|backends\.\S*set_\w+\("
    )
    package = Path(precaudit.__file__).parent
    named = tuple(patch.changed_in for patch in EVERY if isinstance(patch, patches.Setting))
    found = [
        p.relative_to(package).as_posix() for p in package.rglob("*.py") if changing.search(p.read_text())
    ]
    assert found and [path for path in found if not path.startswith(named)] == []
