"""Where the error of one result comes from."""

from dataclasses import dataclass

from precaudit.records.plain import Record


@dataclass(frozen=True, slots=True)
class Share(Record):
    """The part of a result's error that some modules' ops cause, forward and backward."""

    module: str
    """Empty for the model's own `forward` and the loss."""
    share: float
    """Of the squared error. The shares of a budget add up to 1."""
    rel: float
    """The result's relative error if only these ops rounded."""
    inside: int = 0
    """How many submodules are counted in. With 0 it is only the module's own ops."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BudgetRecord(Record):
    result: str
    mode: str | None
    rel: float
    """The result's relative error against fp64."""
    shares: tuple[Share, ...] = ()
    """The largest first."""
    causes: dict[str, float]
    """Shares by cause, such as "reduced precision" and "reduction order"."""
    without_top: float | None = None
    """The relative error when every op but those of the first share rounds as it did."""
    top_in_fp32: float | None = None
    """The relative error of a real run with that module in fp32. Later ones may round its output again."""
    runs: int
    emulated: str | None = None
    caveats: tuple[str, ...] = ()

    @property
    def modules(self) -> dict[str, float]:
        """The shares by module name, the largest first."""
        return {part.module: part.share for part in self.shares}
