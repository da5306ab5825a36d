"""`Advice`: the plain record of which modules to keep in fp32, with ways to print and to apply it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

from precaudit.api.reportable import Reportable
from precaudit.capture.observe.models import walk
from precaudit.emulate.fp32_regions import in_fp32
from precaudit.errors import UsageError
from precaudit.records.advice import AdviceRecord
from precaudit.records.plain import plain
from precaudit.report.advice import advice_page, headline, snippet
from precaudit.report.document import Page
from precaudit.report.screen import render
from precaudit.report.text import as_text


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Advice(AdviceRecord, Reportable):
    """The modules to keep in fp32 so that a mode meets a target.

    `advise` gives one. Print it for a report, or read its fields:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
    >>> x = torch.randn(32, 16)
    >>> advice = precaudit.advise(model, x, mode="bf16", max_rel=1e-4)
    >>> advice.keep_fp32
    ['0']
    >>> advice.error_after <= 1e-4 < advice.error_before
    True
    >>> "torch.autocast" in advice.code  # plain PyTorch to paste into your script
    True
    """

    @property
    def code(self) -> str:
        """Plain PyTorch that applies the advice to `model` for good."""
        return snippet(self)

    def apply(self, model: nn.Module) -> AbstractContextManager[None]:
        """Context: the modules of `keep_fp32` run in fp32, whatever autocast or TF32 setting is around them.

        It does not switch the mode on. Call `backward()` inside the block. The model may be wrapped.

        >>> import torch, precaudit
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
        >>> x = torch.randn(32, 16)
        >>> advice = precaudit.advise(model, x, mode="bf16", max_rel=1e-4)
        >>> in_fp32 = model(x)
        >>> with precaudit.precision("bf16"):
        ...     torch.allclose(model(x), in_fp32, atol=1e-5)
        False
        >>> with advice.apply(model), precaudit.precision("bf16"):
        ...     torch.allclose(model(x), in_fp32, atol=1e-5)
        True
        """
        if not isinstance(model, nn.Module):
            raise UsageError(f"apply takes a torch.nn.Module, not {type(model).__name__}")
        if not self.met:
            raise UsageError(f"there is no advice to apply. {headline(self)}")
        modules = dict(walk(model))
        if missing := [name for name in self.keep_fp32 if name not in modules]:
            raise UsageError(f"this model has no module {missing[0]!r}; the advice was made for another one")
        return in_fp32([modules[name] for name in self.keep_fp32], tf32=self.mode == "tf32")

    def to_dict(self) -> dict[str, Any]:
        """The fields, and whether the target is `met`, as plain data that strict JSON can hold.

        >>> import torch, precaudit
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
        >>> x = torch.randn(32, 16)
        >>> advice = precaudit.advise(model, x, mode="bf16", max_rel=1e-4)
        >>> data = advice.to_dict()
        >>> data["keep_fp32"], data["met"]
        (['0'], True)
        """
        return plain(self) | {"met": self.met}

    def _page(self) -> Page:
        return advice_page(self)

    def __repr__(self) -> str:
        return as_text(render(self._page()))
