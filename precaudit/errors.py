"""The exceptions that precaudit raises."""


class PrecauditError(Exception):
    """Base of every error that precaudit raises on purpose."""


class UsageError(PrecauditError, ValueError, TypeError, RuntimeError):
    """A call that cannot work as written: a wrong value, a wrong type or a wrong moment."""


class TraceFileError(PrecauditError, ValueError):
    """A trace file that cannot be read or written."""


class RankError(PrecauditError, RuntimeError):
    """A rank that failed, died or did not take part."""
