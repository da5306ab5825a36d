"""What a region is held against, and how to run that again without a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept.sites import Place
from precaudit.capture.regions.ambient import Ambient
from precaudit.capture.regions.barrier import Barrier
from precaudit.capture.regions.copies import Copies
from precaudit.capture.regions.draws import Drawn, InductorDraws
from precaudit.numerics.formats import Format
from precaudit.records.ops import Site

OUTPUT, INPUT, GRADIENT = "output", "input", "gradient"


def key(kind: str, position: int) -> str:
    return f"{kind} {position}"


@dataclass
class Narrowed:
    ops: tuple[Site, ...]
    unsure: bool
    keep: Callable[[int], None]
    """Keeps what reproduces the fault, for the result with that node."""


class Reference:
    """Plain PyTorch code that computes what a kernel should. One lasts for all of a trace's calls."""

    compiled = False

    def __init__(self, op: str, function: Callable[..., Any], code: Sequence[Any] = ()) -> None:
        """`code` is what it runs of the user's: functions, modules and ops, which may keep state."""
        self.op, self.function, self.code = op, function, code
        self.written: set[int] | None = None
        """The positions of the inputs that it changes, if they are known to be the same in every call."""
        self.nbytes = 0
        """The most memory that the kernel can take, in its forward or its backward pass, if that is known."""
        self.takes_hooks = False
        """It is known to run under hooks on saved tensors, as `torch.func` does not."""
        self.hides_model = False
        """It is about to call a model, and no hook will see that."""
        self.refusal: str | None = None
        self.cleared: dict[str, float] = {}
        """For each result, the relative gap that noise was last seen to explain."""
        self.narrow_noise: dict[str, tuple[Format, float]] = {}
        self.doubtful: dict[str, float] = {}
        self.faulty: dict[str, Narrowed | None] = {}

    def __call__(self, inputs: Sequence[Any], place: Place | None) -> list[Any]:
        """Its outputs, flat. There is a `place` if it is being traced."""
        return _torch.tree_leaves(self.function(*inputs))

    def narrow(
        self, trial: "Trial", backward: bool, step_site: Callable[[str, Place], Site]
    ) -> Narrowed | None:
        """The ops that a wrong result comes from, if the kernel can be taken apart."""
        return None


@dataclass
class Trial:
    """All that it takes to run one call's reference again."""

    run: Callable[[Sequence[Any]], list[Any]]
    copies: Copies
    ambient: Ambient
    computed: set[int]
    """The inputs that need gradients and may be changed in place, since they are no leaves."""
    drawn: Drawn | None = None
    backend: str = ""

    @contextmanager
    def surroundings(self, modes: list[_torch.TorchDispatchMode]) -> Iterator[None]:
        with self.ambient.restored():
            beneath = [InductorDraws(self.drawn)] if self.drawn and self.drawn.seeds else []
            with _torch.with_modes([*beneath, *modes, *self._barriers()]):
                yield

    @contextmanager
    def in_backward(self, modes: list[_torch.TorchDispatchMode]) -> Iterator[None]:
        """The reference's backward pass may run the user's code too."""
        with self.ambient.state.now().revisited(), _torch.with_modes([*modes, *self._barriers()]):
            yield

    def _barriers(self) -> list[Barrier]:
        storages = self.ambient.state.storages
        return [Barrier(storages)] if storages else []

    def arguments(self, leaves: list[Any]) -> list[Any]:
        return [value.clone() if i in self.computed else value for i, value in enumerate(leaves)]

    def results(
        self,
        mode: _torch.TorchDispatchMode | None,
        cotangents: dict[int, Tensor] | None = None,
        *,
        in_backward: bool = True,
    ) -> dict[str, Tensor]:
        """The outputs and the inputs afterwards or, given the outputs' `cotangents`, the gradients."""
        with _torch.unobserved():
            leaves = self.copies.inputs()
        modes = [] if mode is None else [mode]
        with self.surroundings(modes):
            inputs = self.arguments(leaves)
            outputs = self.run(inputs)
        if cotangents is None:
            return {**named(OUTPUT, outputs), **named(INPUT, inputs)}
        with self.in_backward(modes if in_backward else []):
            return gradients(differentiable(outputs, inputs), cotangents, leaves, keep=False)


def named(kind: str, values: Sequence[Any]) -> dict[str, Tensor]:
    return {key(kind, i): value for i, value in enumerate(values) if isinstance(value, Tensor)}


def differentiable(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """What a kernel's node may get gradients for: an output, the base of one, or an input that it changed."""
    bases = [_torch.base_of(value) if isinstance(value, Tensor) else None for value in outputs]
    return [*outputs, *bases, *inputs]


def gradients(
    ends: Sequence[Any], cotangents: dict[int, Tensor], leaves: Sequence[Any], *, keep: bool
) -> dict[str, Tensor]:
    """Of each leaf that needs one. The `cotangents` are those of the `ends`, by position."""
    wanted = {name: leaf for name, leaf in named(GRADIENT, leaves).items() if leaf.requires_grad}
    used = [i for i in cotangents if ends[i].requires_grad]
    found = torch.autograd.grad(
        [ends[i] for i in used],
        list(wanted.values()),
        [cotangents[i] for i in used],
        retain_graph=keep,
        allow_unused=True,
    )
    pairs = zip(wanted.items(), found, strict=True)
    return {name: torch.zeros_like(leaf) if grad is None else grad for (name, leaf), grad in pairs}
