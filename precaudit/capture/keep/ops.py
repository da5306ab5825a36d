"""One call of an op as a kept program."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept.op_info import info_for
from precaudit.capture.keep import checks, settings, terms
from precaudit.capture.keep.storages import Storages, Stored, stored
from precaudit.capture.keep.terms import Names
from precaudit.emulate import state as emulation
from precaudit.emulate.emulator import is_emulated
from precaudit.records.reproducer.kept import Program, Statement, Term
from precaudit.records.reproducer.source import Inexpressible
from precaudit.records.soundness import is_unique
from precaudit.rules.call import Call, is_inexact, tensors_in
from precaudit.rules.registry import Results, Rule


class Overwritten(Inexpressible):
    """Only a call that is asked for has its inputs copied in any case."""


@dataclass
class Subject:
    """A call that has just run."""

    call: Call
    """As the dispatcher gave it."""
    before: Call | None
    """As the rule resolves it, with the values that its inputs had. None if they are overwritten and lost."""
    rule: Rule
    returned: Any
    results: Results


class OpProgram:
    """Making it only looks at sizes, so that the budget is asked before anything is copied."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.names = subject, Names()
        self.storages = Storages(self.names)
        call = subject.call
        _refuse_what_no_script_repeats(subject)
        for name in call.op.tensors:
            for tensor in tensors_in(call.args.get(name)):
                self.storages.add(tensor, name)
        # Each element of a result gets its value in fp64 and its bound.
        sizes = [real.numel() * (24 if real.is_complex() else 16) for real in subject.results.values()]
        self.nbytes = self.storages.nbytes + sum(sizes)

    def build(self) -> tuple[Program, list[Stored]]:
        subject, call = self.subject, self.subject.call
        assert subject.before is not None
        expected = list(checks.expected(subject.before, subject.rule, subject.results))
        if not expected:
            raise Inexpressible(f"{call.op.name} has no result that can be checked against fp64")
        blocks = self.storages.copy(self._overwritten(subject.before))
        for check, true, allowed in expected:
            blocks += [stored(f"{check.output}.fp64", true), stored(f"{check.output}.allowed", allowed)]
        statements = [self._call()]
        returned = [self._result(subject.results[check.output], statements) for check, _, _ in expected]
        devices = {tensor.device.type for tensor in (*call.tensors(), *subject.results.values())}
        program = Program(
            blocks=tuple(block for block, _ in blocks),
            inputs=tuple(self.storages.inputs),
            parameters=tuple((given.name, Term("name", given.name)) for given in self.storages.inputs),
            statements=tuple(statements),
            returned=tuple(returned),
            settings=settings.flags(devices),
            autocast=self._autocast(),
            modules=settings.defining_modules([call.op.func]),
            torch_version=str(torch.__version__),
            checks=tuple(check for check, _, _ in expected),
        )
        return program, blocks

    def _overwritten(self, before: Call) -> list[tuple[Tensor, Tensor]]:
        call, pairs = self.subject.call, []
        for name in self.subject.rule.written(call):
            now, then = tensors_in(call.args.get(name)), tensors_in(before.args.get(name))
            # What the op only writes, such as `out`, was not copied, and may have had another shape.
            pairs += [(x, y) for x, y in zip(now, then, strict=True) if x is not y and x.numel() == y.numel()]
        return pairs

    def _call(self) -> Statement:
        call, kwargs = self.subject.call, []
        args: list[Term] = []
        for position, name in enumerate(call.op.names):
            if name in call.args:
                value = terms.term(call.args[name], self.storages.name_of)
                if name in call.op.positional and position == len(args):
                    args.append(value)
                else:
                    kwargs.append((name, value))
        result = self.names.new("result") if call.op.returns else ""
        return Statement(result, terms.target(call.op.func), tuple(args), tuple(kwargs))

    def _result(self, real: Tensor, statements: list[Statement]) -> Term:
        """The variable that holds a result. It adds the statements that take it from a tuple."""
        name, path = statements[0].name, _path_to(real, self.subject.returned)
        if not name:  # an op that returns nothing, of which `real` may be only a copy
            real = real if self.storages.name_of(real) else self.subject.call.tensors()[0]
        if path is None or not name:
            return terms.term(real, self.storages.name_of)
        for index in path:
            args = Term("name", name), terms.term(index)
            name = self.names.new("result")
            statements.append(Statement(name, "operator.getitem", args))
        return Term("name", name)

    def _autocast(self) -> tuple[tuple[str, str], ...]:
        """Autocast has already cast the inputs of any other op."""
        if not info_for(self.subject.call.op.func).autocasts:
            return ()
        with _torch.autocast_restored():
            return settings.autocast()


def has_one_answer(call: Call) -> bool:
    return is_unique(call.op.name) or (call.op.base == "topk" and call["sorted"])


def _refuse_what_no_script_repeats(subject: Subject) -> None:
    call, rule = subject.call, subject.rule
    if subject.before is None:
        raise Overwritten(f"{call.op.name} had overwritten its inputs when the fault showed")
    if rule.drawn and not call.op.base.startswith("_scaled_mm") and call.get("dropout_p", default=1):
        raise Inexpressible(f"{call.op.name} draws random numbers, so another run gives another result")
    if not has_one_answer(call):
        raise Inexpressible(f"{call.op.name} has several right answers, so fp64's says little")
    inexact = any(map(is_inexact, call.tensors()))
    if inexact and (mode := emulation.describe()) and is_emulated(call.op.func, call.tensors()):
        raise Inexpressible(f"precaudit emulated {mode} in {call.op.name}, which torch alone does not do")


def _path_to(real: Tensor, returned: Any) -> tuple[int, ...] | None:
    if real is returned:
        return ()
    for index, item in enumerate(returned if isinstance(returned, (list, tuple)) else ()):
        if (rest := _path_to(real, item)) is not None:
            return (index, *rest)
    return None
