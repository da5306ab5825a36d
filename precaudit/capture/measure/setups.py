"""How to measure an op's calls: which elements, and when the reference runs. It is worked out once."""

from collections.abc import Sequence
from operator import methodcaller

import torch
from torch import Tensor

from precaudit.capture.measure import reference, samples, sensitivity
from precaudit.capture.measure.reference import Take
from precaudit.records.ops import KINKED
from precaudit.rules.call import Call, is_tensor_type, tensors_in, wide_dtype
from precaudit.rules.registry import Results, Rule
from precaudit.rules.sampling import SMALL, WHOLE, Piece, Selector, fitted, sample_of

MOST_SENT = 1 << 17
"""Elements of one call to send to the host. It would take longer over more than the GPU's launches do."""
_WIDEST = (torch.float64, torch.complex128)
_JOINED = (torch.float32, torch.float16, torch.bfloat16)
"""Not fp64: a vectorised loop and its tail can differ in the last bit, which would look like an error."""
_SINGULAR = frozenset(
    f"aten.{name}" for name in ("log", "log2", "log10", "reciprocal", "rsqrt", "sign", "sqrt")
)
_ROWS = 6
"""About how many a sample has: the operands, the result, the shadow, the reference and its scale."""


class Setup:
    """For the calls that have one op, and the same layouts and other arguments."""

    def __init__(self, call: Call, rule: Rule, exhaustive: bool, results: Results, *, exact: bool) -> None:
        """An op that is `exact` by definition needs no operands. One in place has no `results` yet."""
        self.rule, self.exact, self.thin = rule, exact, not (exhaustive or rule.sparse)
        self.is_foreign = call.op.namespace != "aten"
        self.is_optional = "output_mask" in call.op.names or bool(rule.outputs)
        """Its reference may leave out a result."""
        self.written = rule.written(call)
        self.may_jump = not self.written and _is_singular(call)
        """Its error jumps in healthy runs too, so on a GPU every element's own error is found in advance."""
        self.rounds_alpha = not exact and rule.elementwise and _scales_16_bits(call)
        """A CPU rounds `alpha` to the tensors' dtype. In fp16, little may be left of a learning rate."""
        self.pieces = () if exact else reference.pieces(call, rule, exhaustive)
        self.cuts = [_fitted_cuts(call, piece) for piece in self.pieces]
        self.on_cpu = all(tensor.is_cpu for tensor in results.values() or call.tensors())
        self.joins = exact or (not exhaustive and _can_be_joined(call, rule, results))
        """One reference serves all of them, at the flush. An optimizer runs the same ops on many tensors."""
        self.numbers = _numbers(call, rule, results) if self.joins and not exact else []
        """These arguments are not stacked, so only the calls in which they are equal join."""
        self.waits = self.joins or (not self.on_cpu and self._is_worth_sending(call, results))
        """The reference runs at the flush, on the host. On a GPU it would take dozens of small kernels."""
        self.is_copied_whole = self.joins and self.on_cpu and not exact and not self.pieces[0].cuts
        self.widen = _widener([*call.tensors(), *results.values()])
        self.places = call.places()
        self.overwritten = _overwritten(call, rule) if self.written else []
        changes = (value for piece in self.pieces for value in piece.changes.values())
        self.is_reusable = not any(isinstance(value, Tensor) for value in changes)
        """A piece may hold values that it has picked from this call."""

    def _is_worth_sending(self, call: Call, results: Results) -> bool:
        if not _is_portable(call, self.rule, results):
            return False
        count = 0
        for piece, cuts in zip(self.pieces, self.cuts, strict=True):
            operands = reference.cut_out(call.replace(**piece.changes), cuts, Tensor.detach).tensors()
            count += sum(map(Tensor.numel, operands))
            for name, real in results.items():
                selector = reference.selector_of(piece, name)
                if selector is not None and reference.is_recorded(name, real, self.rule):
                    count += selector(real).numel()
        return count <= MOST_SENT


class Target:
    """Where the measured elements of one result are, and what its sample says about it."""

    def __init__(self, name: str, real: Tensor, call: Call, piece: int, selector: Selector) -> None:
        self.piece, self.length = piece, selector(real).numel()
        self.select = None if selector == WHOLE else fitted(selector, [real])
        self.is_sampled = real.numel() > SMALL or selector != WHOLE
        self.description = samples.Description(name, real, call, selector)
        self.terms = sensitivity.terms(call.tensors(), real)


class Targets:
    """Of the `recorded` results, those that a piece computes."""

    def __init__(self, setup: Setup, call: Call, results: Results, recorded: Sequence[str]) -> None:
        self.by_name: dict[str, Target] = {}
        for name in recorded:
            if setup.exact:
                self.by_name[name] = Target(name, results[name], call, 0, sample_of(results[name]))
            for i, piece in enumerate(setup.pieces):
                if (selector := reference.selector_of(piece, name)) is not None:
                    self.by_name[name] = Target(name, results[name], call, i, selector)
        self.blanks = {name: torch.empty(0, dtype=t.dtype, device="cpu") for name, t in results.items()}
        """An empty tensor for each result, in order. The first one's dtype tells what the op returns."""
        lengths = [target.length for target in self.by_name.values()]
        self.nbytes = _ROWS * torch.float64.itemsize * sum(lengths) if setup.on_cpu else 0
        """That a waiting measurement holds. A GPU's copies are counted by the staging."""


def _is_singular(call: Call) -> bool:
    """Whether one input near zero, or on the other side of a corner, can have any effect on its result."""
    if call.op.name == "aten.div":
        return isinstance(call["other"], Tensor) and call["other"].numel() > 1
    return call.op.name in KINKED or call.op.name in _SINGULAR


def _scales_16_bits(call: Call) -> bool:
    return "alpha" in call.args and any(tensor.itemsize == 2 for tensor in call.tensors())


def _fitted_cuts(call: Call, piece: Piece) -> dict[str, Take]:
    """Only the layouts of the op's own arguments are sure to be the same in every call."""
    cuts: dict[str, Take] = dict(piece.cuts)
    for name, selector in piece.cuts.items():
        if name in call.op.tensors and name not in piece.changes:
            cuts[name] = fitted(selector, tensors_in(call.args.get(name)))
    return cuts


def _widener(tensors: list[Tensor]) -> Take:
    """How to copy a part of any of these. A later cast could meet another `set_flush_denormal`."""
    if all(map(Tensor.is_floating_point, tensors)):
        return methodcaller("to", torch.float64, copy=True)
    return lambda part: part.to(wide_dtype(part.dtype), copy=True)


def _overwritten(call: Call, rule: Rule) -> list[tuple[int, bool, bool]]:
    """For a closer look at an op in place: each tensor's position, and whether it is written and read."""
    if call.op.namespace == "aten" and max(map(Tensor.numel, call.tensors())) <= SMALL:
        return []
    written, unread = rule.written(call), rule.overwrites + call.op.outs
    return [(i, name in written, name not in unread) for i, name in enumerate(call.names())]


def _is_portable(call: Call, rule: Rule, results: Results) -> bool:
    """Whether the op's reference exists on the CPU, and means the same there."""
    if call.op.namespace != "aten" or call.op.outs or not (rule.scale or rule.elementwise):
        return False
    if rule.patches and rule.patches(call):  # of two writes to one place, each device may keep another
        return False
    # Two devices differ in fp64's last bits, which would look like the error of an op that runs in fp64.
    return not any(t.dtype in _WIDEST for t in (*results.values(), *call.tensors()) if not t.is_cpu)


def _can_be_joined(call: Call, rule: Rule, results: Results) -> bool:
    """Whether the op gives the same on operands that are stacked along a new first axis."""
    operands = call.tensors()
    if not (rule.elementwise and rule.scale and operands and _is_portable(call, rule, results)):
        return False
    if call.get("rounding_mode"):  # it has no bound then, and so may need an estimate of its own
        return False
    result = next(iter(results.values()), operands[0])
    if result.dtype not in _JOINED or not result.numel() or len(results) > 1:
        return False
    numbers = _numbers(call, rule, results)
    arrays = [operand for name, operand in zip(call.names(), operands, strict=True) if name not in numbers]
    for operand in arrays:
        if operand.ndim > result.ndim or operand.device != result.device or operand.dtype in _WIDEST:
            return False
    has_one_each = all(is_tensor_type(type(call[name])) and call[name].numel() == 1 for name in numbers)
    return bool(arrays) and has_one_each and not any(map(Tensor.is_complex, operands))


def _numbers(call: Call, rule: Rule, results: Results) -> list[str]:
    """The arguments in which a tensor stands for one number. Some ops take it in no other shape."""
    rank = next(iter(results.values() or call.tensors())).ndim
    numbers = []
    for name, operand in zip(call.names(), call.tensors(), strict=True):
        is_beside_lists = rule.split is not None and call[name] is operand
        if name == "value" or is_beside_lists or operand.ndim == 0 < rank:
            numbers.append(name)
    return numbers
