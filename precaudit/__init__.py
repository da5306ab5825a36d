"""A numerical precision auditor for PyTorch.

Names load on first use, so that importing the package does not import torch.

Two runs give different numbers: is it rounding or a bug? Record each with `trace`, then `compare` them.
Here it is only the rounding of bf16:

>>> import torch, precaudit
>>> _ = torch.manual_seed(0)
>>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
>>> def traced(mode):
...     with precaudit.trace(model, quiet=True) as run, precaudit.precision(mode):
...         model(x)
...     return run
>>> print(precaudit.compare(traced("fp32"), traced("bf16")).verdict)
reduced_precision
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from precaudit._version import __version__ as __version__

if TYPE_CHECKING:
    from precaudit import audit as audit
    from precaudit import testing as testing
    from precaudit.api.advice import Advice as Advice
    from precaudit.api.budget import Budget as Budget
    from precaudit.api.compare import Comparison as Comparison
    from precaudit.api.compare import compare as compare
    from precaudit.api.compare import load as load
    from precaudit.api.guard import Guard as Guard
    from precaudit.api.guard import guard as guard
    from precaudit.api.sweep import Sweep as Sweep
    from precaudit.api.trace import Trace as Trace
    from precaudit.api.trace import trace as trace
    from precaudit.api.trace import watch as watch
    from precaudit.emulate.precision import precision as precision
    from precaudit.errors import PrecauditError as PrecauditError
    from precaudit.errors import RankError as RankError
    from precaudit.errors import TraceFileError as TraceFileError
    from precaudit.errors import UsageError as UsageError
    from precaudit.experiments.advise import advise as advise
    from precaudit.experiments.budget import budget as budget
    from precaudit.experiments.models import check_models as check_models
    from precaudit.experiments.outputs import check_outputs as check_outputs
    from precaudit.experiments.parallel.check import check_parallel as check_parallel
    from precaudit.experiments.runs import check_runs as check_runs
    from precaudit.experiments.sweep import sweep as sweep
    from precaudit.numerics.formats import FORMATS as FORMATS
    from precaudit.numerics.formats import Format as Format
    from precaudit.numerics.rounding import round_to as round_to
    from precaudit.numerics.rounding import ulp_error as ulp_error
    from precaudit.records.comparison import Basis as Basis
    from precaudit.records.comparison import Verdict as Verdict
    from precaudit.records.findings import Finding as Finding
    from precaudit.records.findings import Severity as Severity
    from precaudit.records.ops import ErrorStats as ErrorStats
    from precaudit.records.ops import OpRecord as OpRecord
    from precaudit.records.ops import Phase as Phase
    from precaudit.records.ops import Site as Site
    from precaudit.records.ops import Split as Split
    from precaudit.records.ops import Unaudited as Unaudited
    from precaudit.records.rounded import Rounded as Rounded
    from precaudit.rules.registry import register_rule as register_rule

_HOMES = {
    "check_parallel": "experiments.parallel.check",
    "check_models": "experiments.models",
    "check_outputs": "experiments.outputs",
    "check_runs": "experiments.runs",
    "Rounded": "records.rounded",
    "RankError": "errors",
    "TraceFileError": "errors",
    "Basis": "records.comparison",
    "Verdict": "records.comparison",
    "Comparison": "api.compare",
    "load": "api.compare",
    "compare": "api.compare",
    "Budget": "api.budget",
    "budget": "experiments.budget",
    "Advice": "api.advice",
    "advise": "experiments.advise",
    "Severity": "records.findings",
    "Finding": "records.findings",
    "Sweep": "api.sweep",
    "sweep": "experiments.sweep",
    "register_rule": "rules.registry",
    "Unaudited": "records.ops",
    "OpRecord": "records.ops",
    "Split": "records.ops",
    "ErrorStats": "records.ops",
    "Phase": "records.ops",
    "Site": "records.ops",
    "Guard": "api.guard",
    "guard": "api.guard",
    "Trace": "api.trace",
    "watch": "api.trace",
    "trace": "api.trace",
    "precision": "emulate.precision",
    "PrecauditError": "errors",
    "UsageError": "errors",
    "FORMATS": "numerics.formats",
    "Format": "numerics.formats",
    "round_to": "numerics.rounding",
    "ulp_error": "numerics.rounding",
}
_SUBMODULES: tuple[str, ...] = (
    "nn",
    "audit",
    "testing",
)

__all__ = sorted([*_HOMES, *_SUBMODULES])


def _imported(module: str) -> Any:
    """Importing rich draws from Python's generator, which the user may have seeded by now."""
    state = random.getstate()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        random.setstate(state)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _imported(name)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_imported(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
