"""What precaudit knows about each op, and how users add to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from precaudit import _torch
from precaudit.errors import Unsupported as Unsupported
from precaudit.errors import UsageError
from precaudit.rules import custom_kernels, domains
from precaudit.rules.call import Call, Signature
from precaudit.rules.repeats.state import State
from precaudit.rules.sampling import Piece

Results = Mapping[str, Tensor]

_BEFORE_RULE = "<state of the rule>"
"""Like `BEFORE`, for a user's reference and scale."""


class Scale(NamedTuple):
    """What rounding can do to one result."""

    terms: int
    """Roundings behind one element."""
    magnitude: Tensor | None = None
    """`sum(|terms|)` of each element, up to its sign and broadcasting. None if it is the result itself."""
    staged: int = 0
    """How many intermediates of that magnitude a kernel may round to the result's format."""


@dataclass(frozen=True, eq=False)
class Rule:
    """Every part is optional: an op without a rule is replayed whole on fp64 arguments."""

    reference: Callable[[Call], Any] = Call.run
    """The op in fp64. It returns what the op does; trailing opaque results may be left out or None."""
    sample: Callable[[Call], list[Piece] | None] | None = None
    scale: Callable[[Call, Results], Mapping[str, Scale]] | None = None
    outputs: tuple[str | None, ...] | None = None
    """Names of the returned values. None marks a saved mean or the like: `_1` by position, with no record."""
    resolve: Callable[[Call], Call] | None = None
    """Rewrites the real call first: defaults that depend on its dtype, flags that fp64 does not take."""
    drawn: Callable[[Call, Any], dict[str, Any]] | None = None
    """Takes from the real result what the reference needs as extra arguments, such as random draws."""
    exposes: Callable[[Call, dict[str, Tensor]], dict[str, Tensor]] | None = None
    """Changes what counts as the results: it may cut off padding, or add a draw that the kernel hides."""
    split: Callable[[Call], list[Call]] | None = None
    """Splits an op over lists of tensors into one call for each position."""
    writes: Callable[[Call], tuple[str, ...]] | None = None
    """Arguments that the op changes although its schema does not say so."""
    overwrites: tuple[str, ...] = ()
    """Arguments whose values are not read."""
    ignores: Callable[[Call], tuple[str, ...]] | None = None
    """The same, where it depends on the call."""
    patches: Callable[[Call], bool] | None = None
    """Whether it only replaces some elements of `self`, so that the others need have no values yet."""
    follows: tuple[str, ...] = ()
    """Results that are bookkeeping or random draws: their shadows are the real values."""
    operands: tuple[str, ...] = ()
    """Arguments that hardware may read in a narrower format, such as TF32."""
    divisor: Callable[[Call, Any], float | Tensor | None] | None = None
    top_scores: Callable[[Call], Tensor | None] | None = None
    """Of a softmax: about the largest score in each row."""
    moves: bool = False
    """It only moves data, and rounds only if the dtypes differ."""
    elementwise: bool = False
    sparse: bool = False
    """Most of the result is zero, so a thinned sample would miss what matters."""
    sets_shape: tuple[str, ...] = ()
    """Arguments whose decisions set the result's shape, so the shadow has to follow the real ones."""

    def undeclared(self, call: Call) -> tuple[str, ...]:
        return tuple(n for n in self.writes(call) if n not in call.op.written) if self.writes else ()

    def written(self, call: Call) -> tuple[str, ...]:
        return call.op.written + self.undeclared(call) if self.writes else call.op.written

    def results(self, call: Call, returned: Any) -> dict[str, Tensor]:
        op = call.op
        if type(returned) is Tensor and not (op.unreturned or self.writes or self.outputs or self.exposes):
            return {op.returns[0]: returned}  # as nearly every op does
        changed = op.unreturned + self.undeclared(call) if self.writes else op.unreturned
        found = call.results(returned, self.outputs or op.returns, changed)
        if self.outputs and None in self.outputs:
            # cuDNN's RNN hands back its weights' buffer, and attention its offsets. They were not written.
            given = {_torch.storage_id(t) for t in call.tensors() if _torch.has_memory(t)}
            for name in [name for name, t in found.items() if name[0] == "_" and _torch.has_memory(t)]:
                if _torch.storage_id(found[name]) in given:
                    del found[name]
        return self.exposes(call, found) if self.exposes else found


_rules: dict[str, Rule] = {}
_listeners: list[Callable[[], None]] = []


def register(names: str | Iterable[str], rule: Rule) -> None:
    """Register a rule for every overload of the named ops; a bare name is in `aten`."""
    for name in names.split() if isinstance(names, str) else names:
        name = name if "." in name else f"aten.{name}"
        if name in _rules:
            raise UsageError(f"{name} already has a rule")
        _rules[name] = rule
    for forget in _listeners:
        forget()


def registered(op: Signature) -> Rule | None:
    return _rules.get(str(op.func)) or _rules.get(op.name)


def on_register(forget: Callable[[], None]) -> None:
    """Have a cache of rules cleared whenever one is added."""
    _listeners.append(forget)


Reference = TypeVar("Reference", bound=Callable[..., Any])


def register_rule(
    op: Any, *, scale: Callable[..., tuple[int, Tensor]] | None = None
) -> Callable[[Reference], Reference]:
    """Decorator: use the function as the fp64 reference of `op`, a `torch.ops` op or a `custom_op`.

    The function takes the op's arguments, with floating-point tensors in fp64, and returns and changes
    what the op does. `scale` takes the same arguments and returns the number of terms behind an element
    of the first result and the sum of their absolute values; with it the op is held to an error bound.

    `op` may also be a subclass of `autograd.Function` or a Triton kernel. The function then takes the
    arguments of `apply` or of the launch, in their own dtypes, and does the same in plain PyTorch. Its
    gradients are the reference for the kernel's backward.

    To check your own kernel, say what it should compute. An op takes one rule for the life of the process.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> @torch.library.custom_op("example::row_sum", mutates_args=())
    ... def row_sum(x: torch.Tensor) -> torch.Tensor:
    ...     return x[:, 1:].sum(1)  # a bug: it skips the first column
    >>> @precaudit.register_rule(row_sum, scale=lambda x: (x.shape[1], x.abs().sum(1)))
    ... def row_sum_in_fp64(x):
    ...     return x.sum(1)
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = row_sum(torch.randn(8, 100))
    >>> [(finding.kind, finding.site.op) for finding in run.findings]
    [('inaccurate_op', 'example.row_sum')]
    """
    if custom_kernels.is_function(op) or custom_kernels.is_triton(op):
        if scale is not None:
            raise UsageError(
                f"{custom_kernels.name_of(op)} takes no scale: its reference's ops have their own"
            )
        return partial(_register_kernel, op)
    target = _torch.custom_op_overload(op)
    if not isinstance(target, (_torch.OpOverload, _torch.OpOverloadPacket)):
        raise UsageError(
            "register_rule needs an op such as torch.ops.mylib.my_op, a subclass of autograd.Function or a "
            f"Triton kernel, not {op!r}"
        )

    def scales(call: Call, results: Results) -> dict[str, Scale]:
        assert scale is not None
        terms, magnitude = _apply(scale, call)
        return {next(iter(results)): Scale(terms, magnitude, staged=1)}

    def decorate(reference: Reference) -> Reference:
        if not callable(reference) or not (scale is None or callable(scale)):
            raise UsageError(f"the reference and the scale of {target} must be functions")

        def resolve(call: Call) -> Call:
            return call.with_state().replace(**{_BEFORE_RULE: State([reference, scale, *call.others()])})

        rule = Rule(lambda call: _apply(reference, call), scale=scales if scale else None, resolve=resolve)
        register([str(target)], rule)
        return reference

    return decorate


def _register_kernel(kernel: Any, reference: Reference) -> Reference:
    if not callable(reference):
        raise UsageError(f"the reference of {custom_kernels.name_of(kernel)} must be a function")
    custom_kernels.register(kernel, reference)
    return reference


def _apply(function: Callable[..., Any], call: Call) -> Any:
    keywords: Sequence[str] = call.op.names[len(call.op.positional) :]
    call = protected(call)

    def work() -> Any:
        with domains.confining(call):
            return function(
                *(call[name] for name in call.op.positional), **{name: call[name] for name in keywords}
            )

    return call[_BEFORE_RULE].repeat(work)


def protected(call: Call) -> Call:
    """The call with copies of what it only reads, for code that may write where it does not say it does."""
    return call.map(Tensor.clone).replace(**{n: call.args[n] for n in call.op.written if n in call.args})


def absolute(call: Call) -> Call:
    """The call on absolute values. For an op that is linear in its operands this gives `sum(|terms|)`."""
    scalars = {name: abs(call[name]) for name in ("alpha", "beta") if name in call.args}
    found = call.map(lambda t: t.abs() if t.is_floating_point() else t.clone())
    return found.replace(**scalars) if scalars else found
