"""All that follows from an op, the layouts of its tensors and its other arguments. It is worked out once."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from precaudit.capture.measure import reference
from precaudit.capture.measure.setups import Setup, Targets
from precaudit.capture.shadow import following
from precaudit.capture.shadow.replay import Operands, Returns
from precaudit.records.graph import Argument, Role
from precaudit.rules import decisions
from precaudit.rules.call import Call, is_inexact, is_list_type, is_tensor_type, subclasses_of
from precaudit.rules.registry import Results, Rule
from precaudit.rules.sampling import SMALL

_MOST_PLANS = 1 << 13
"""Decoding meets new shapes at every token, and an optimizer a new step size at every step."""
_is_printed = subclasses_of(
    int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format
)
_NOT_MATHEMATICS = frozenset(
    """size shape sizes input_sizes input_size output_size bias_sizes normalized_shape split_sizes N C HxW
    layout device pin_memory non_blocking memory_format generator half_to_float output_mask grad_input_mask
    max_q max_k batch_sizes compute_log_sumexp return_debug_mask sparse_grad unsafe benchmark deterministic
    cudnn_enabled allow_tf32 num_weights""".split()  # noqa: SIM905
)

_plans: dict[tuple[Any, ...], Any] = {}

Planned = TypeVar("Planned")


def plan_for(call: Call, tensors: list[Tensor], rule: Rule, exhaustive: bool) -> "Plan":
    """`tensors` are the call's."""
    key = call.op, rule, exhaustive, _outline(call.args, call.args, tensors)
    try:
        return _plans[key]
    except KeyError:
        return _kept(key, Plan(call, rule, exhaustive))


def operands_of(call: Call, rule: Rule) -> Operands:
    """For a whole op over lists, whose numbers change at every step and matter only to its positions."""
    names = [name for name in call.op.tensors if name in call.args]
    key = call.op, rule, _outline(call.args, names, call.tensors())
    return _plans.get(key) or _kept(key, Operands(call, rule))


def _kept(key: tuple[Any, ...], plan: Planned) -> Planned:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _outline(args: Any, names: Iterable[Any], tensors: Sequence[Tensor] = ()) -> tuple[Any, ...]:
    """What a plan may depend on. As text, 0.0 differs from -0.0 and 1 from 1.0, and NaN equals itself."""
    outline: list[Any] = [*map(Tensor.stride, tensors), *map(Tensor.is_neg, tensors)]
    for name in names:
        is_list = is_list_type(type(args[name]))
        outline += [(name, is_list)]
        for item in args[name] if is_list else (args[name],):
            if is_tensor_type(type(item)):
                outline += item.shape, item.dtype, item.device
            elif is_list_type(type(item)):
                outline += (_outline(item, range(len(item))),)
            else:
                outline += (f"{item!r}" if _is_printed(type(item)) else type(item),)
    return tuple(outline)


class Plan:
    """It holds no tensor, and no object of the user's."""

    def __init__(self, call: Call, rule: Rule, exhaustive: bool) -> None:
        op, tensors = call.op, call.tensors()
        self.rule, self.exhaustive, self.written = rule, exhaustive, rule.written(call)
        self.operands = Operands(call, rule)
        self.names = self.operands.names
        unread = rule.overwrites + op.outs + (rule.ignores(call) if rule.ignores else ())
        self.reads = [name not in unread for name in self.names]
        self.patches = bool(rule.patches and rule.patches(call))
        self.arguments = scalar_arguments(call)
        self.may_quantise = following.may_quantise(op) or following.casts_to_fp8(call)
        self.before = Outcome(self, call, {})
        """What can be said before the op has run."""
        self.target: int | None = None
        """If it may change floats in place, element by element: their position among the call's tensors."""
        if rule.elementwise and "self" in self.written and "self" in self.names and not self.before.is_exact:
            position = self.names.index("self")
            self.target = position if tensors[position].is_floating_point() else None
        self._forms: tuple[Any, ...] = ()
        self._after = self.before

    def outcome(self, call: Call, results: Results) -> "Outcome":
        """Only the few ops whose shapes depend on values have another than last time."""
        forms: tuple[Any, ...] = ()
        for name in results:
            real = results[name]
            forms += name, real.shape, real.stride(), real.dtype
        if forms != self._forms:
            self._forms, self._after = forms, Outcome(self, call, results)
        return self._after


class Outcome:
    """What follows once the layouts of the results are known too."""

    def __init__(self, plan: Plan, call: Call, results: Results) -> None:
        rule, everything = plan.rule, [*call.tensors(), *results.values()]
        self._rule, self._exhaustive = rule, plan.exhaustive
        rounds_nothing = rule.moves and _has_one_format(everything) and not _converts(rule, everything)
        self.is_exact = rounds_nothing and not plan.exhaustive and any(t.numel() > SMALL for t in everything)
        """It moves much data, and its own error is zero by definition."""
        only_integers = bool(results) and not any(map(is_inexact, everything))
        self.keeps_exact = rounds_nothing if rule.moves else only_integers
        """From inputs that equal their shadows, it makes results that do."""
        self.outputs = [Output(call, rule, name, real) for name, real in results.items()]
        if rule.drawn:  # a kernel's own draw, such as a dropout mask, is what its other results are made from
            self.outputs.sort(key=lambda output: output.role is not Role.DRAW)
        self.recorded = [output.name for output in self.outputs if output.is_recorded]
        self.returns = Returns(results)
        self.setup: Setup | None = None
        self.targets: Targets | None = None

    def new_setup(self, call: Call, results: Results) -> Setup:
        setup = Setup(call, self._rule, self._exhaustive, results, exact=self.is_exact)
        self.setup = setup if setup.is_reusable else None
        return setup

    def new_targets(self, setup: Setup, call: Call, results: Results) -> Targets:
        """For an op in place, the setup is that of the outcome `before` it."""
        targets = Targets(setup, call, results, self.recorded)
        self.targets = targets if setup.is_reusable else None
        return targets


class Output:
    """One result."""

    def __init__(self, call: Call, rule: Rule, name: str, real: Tensor) -> None:
        op, both = call.op, [*call.tensors(), real]
        self.name, self.is_inexact, self.role = name, is_inexact(real), _role(call, rule, name, real)
        # MX scales are powers of two, with no digits to measure, and rearranging them is exact.
        is_scale = real.dtype is torch.float8_e8m0fnu and rule.moves and _has_one_format(both)
        self.is_recorded = not is_scale and reference.is_recorded(name, real, rule)
        self.is_chosen = self.role is Role.DECISION or decisions.is_rounding(op)
        self.is_ranked = self.role is not Role.DRAW and not self.is_inexact and decisions.is_ranking(op)
        self.holds_tokens = op.name == "aten.cat" and real.dtype is torch.int64 and real.dim() == 2
        self.weighs_scores = rule.top_scores is not None and name == "out"
        self.has_notes = (
            self.role is Role.DRAW or self.holds_tokens or self.weighs_scores or rule.divisor is not None
        )


def _role(call: Call, rule: Rule, name: str, real: Tensor) -> Role:
    if rule.drawn and name in rule.follows:
        return Role.DRAW
    if rule.moves and not _converts(rule, [*call.tensors(), real]):
        return Role.MOVE
    if is_inexact(real):
        return Role.CAST if rule.moves else Role.COMPUTE
    return Role.DECISION if any(map(is_inexact, call.tensors())) else Role.COMPUTE


def _has_one_format(tensors: list[Tensor]) -> bool:
    """Whether every floating-point tensor has one dtype, so that moving data rounds nothing."""
    return len({tensor.dtype for tensor in tensors if is_inexact(tensor)}) <= 1


def _converts(rule: Rule, tensors: list[Tensor]) -> bool:
    """Whether this is a copy to another dtype."""
    return rule.elementwise and len({tensor.dtype for tensor in tensors}) > 1


def scalar_arguments(call: Call) -> tuple[tuple[str, Argument], ...]:
    """Those that a node keeps of its op."""
    op, found = call.op, []
    for name in op.names:
        if name in _NOT_MATHEMATICS or name in op.dtypes:
            continue
        value = call.args.get(name, op.defaults.get(name))
        if isinstance(value, (list, tuple)) and name not in op.tensors:
            value = value[0] if name == "scalars" and len(value) == 1 else repr(list(value))
        if isinstance(value, complex):
            value = repr(value)
        if isinstance(value, (bool, int, float, str)) or (value is None and name not in op.tensors):
            found.append((name, value))
    return tuple(found)
