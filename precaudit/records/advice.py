"""Which modules to keep in fp32."""

from dataclasses import dataclass

from precaudit.records.plain import Record


@dataclass(frozen=True, eq=False, kw_only=True)
class AdviceRecord(Record):
    """Every error is relative to fp64 and was measured by a run. It is infinite if that run broke."""

    mode: str
    max_rel: float
    result: str
    """What the errors are of. Of several results, the least accurate counts."""
    keep_fp32: list[str]
    """Names as in `named_modules()`; `[""]` is the whole model. Empty if none is needed, or none helps."""
    error_before: float
    error_after: float
    error_fp32: float
    """With the whole model in fp32."""
    error_without: dict[str, float]
    """For each kept module, the error when it alone is dropped from the set."""
    kept_parameters: int
    parameters: int
    runs: int
    emulated: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def met(self) -> bool:
        return self.error_after <= self.max_rel
