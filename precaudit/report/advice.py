"""The report of advice, with the plain PyTorch that follows it."""

import textwrap
from collections.abc import Iterator

from precaudit.records.advice import AdviceRecord
from precaudit.report import text
from precaudit.report.document import Block, Break, Code, Page, Paragraph, Row, Table, abridged

_WITHOUT_AUTOCAST = """\
def widen(x):
    if type(x) in (tuple, list):
        return type(x)(map(widen, x))
    return x.float() if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) else x

def in_fp32(forward):
    def run(*args, **kwargs):
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return forward(*widen(args), **{k: widen(v) for k, v in kwargs.items()})
    return run
"""
_WITHOUT_TF32 = """\
def in_fp32(forward):  # the forward pass only; advice.apply also covers backward
    def run(*args, **kwargs):
        flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        before = [flag.fp32_precision for flag in flags]
        for flag in flags:
            flag.fp32_precision = "ieee"
        try:
            return forward(*args, **kwargs)
        finally:
            for flag, value in zip(flags, before):
                flag.fp32_precision = value
    return run
"""
_LOOP = """\
    module = model.get_submodule(name)
    module.forward = in_fp32(module.forward)
"""
_SHOWN = 12


def snippet(advice: AdviceRecord) -> str:
    """Python that does to `model` what the advice says, with nothing but torch."""
    if not advice.keep_fp32:
        return ""
    names = repr(advice.keep_fp32)
    if len(names) > 60:
        names = "[\n" + textwrap.indent("".join(f"{name!r},\n" for name in advice.keep_fp32), "    ") + "]"
    return f"{_WITHOUT_TF32 if advice.mode == 'tf32' else _WITHOUT_AUTOCAST}\nfor name in {names}:\n{_LOOP}"


def headline(advice: AdviceRecord) -> str:
    mode, target, error = (
        advice.mode,
        f"{advice.max_rel:g}",
        f"the relative error of {text.safe(advice.result)}",
    )
    before, after = text.number(advice.error_before), text.number(advice.error_after)
    if not advice.met:
        return (
            f"Nothing meets max_rel={target}: {error} is {before} in {mode}, and still "
            f"{text.number(advice.error_fp32)} with the whole model in fp32."
        )
    if not advice.keep_fp32:
        return f"{mode} already meets max_rel={target}: {error} is {before}. Nothing needs to stay in fp32."
    if advice.keep_fp32 == [""]:
        return (
            f"Only the whole model in fp32 meets max_rel={target}: {error} falls from {before} in {mode} to "
            f"{after}. Code in the model's own forward can be kept apart only once it is in a submodule."
        )
    return (
        f"Keep {text.count(len(advice.keep_fp32), 'module')} in fp32, and {mode} meets max_rel={target}: "
        f"{error} falls from {before} to {after}."
    )


def next_step(advice: AdviceRecord) -> str:
    if not advice.met:
        return (
            "Next: allow a larger max_rel, or find out with precaudit.trace which ops limit the accuracy "
            "in fp32."
        )
    if not advice.keep_fp32:
        return f"Next: use {advice.mode} as it is, and check a few other batches."
    if advice.keep_fp32 == [""]:
        return "Next: run the model in fp32, or allow a larger max_rel."
    return "Next: run forward and backward inside `with advice.apply(model):`, or copy the code below."


def advice_page(advice: AdviceRecord) -> Page:
    blocks: list[Block] = [Break()]
    if advice.keep_fp32 and advice.keep_fp32 != [""]:
        blocks += _kept(advice)
    blocks += [Paragraph(f"Note: {note}.", "warning") for note in advice.notes]
    runs = text.count(advice.runs, "run")
    blocks.append(
        Paragraph(f"Measured on this batch against fp64, in {runs}.{text.emulated(advice.emulated)}")
    )
    return Page(
        "precaudit: advice", headline(advice), "good" if advice.met else "bad", blocks, next_step(advice)
    )


def _kept(advice: AdviceRecord) -> Iterator[Block]:
    rows: list[Row] = [(name, f"{advice.error_without[name]:.2e}") for name in advice.keep_fp32]
    shown = abridged(rows, _SHOWN, lambda hidden: (f"{hidden:,} more in .keep_fp32",))
    yield Table(("keep in fp32", f"error if it alone is left in {advice.mode}"), shown, (False, True))
    yield Paragraph(f"Parameters in these modules: {advice.kept_parameters:,} of {advice.parameters:,}.")
    yield Break()
    yield Paragraph("The same in plain PyTorch:")
    yield Code(snippet(advice).rstrip())
