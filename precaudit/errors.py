"""The exceptions that precaudit raises."""


class PrecauditError(Exception):
    """Base of every error that precaudit raises on purpose.

    >>> import precaudit
    >>> try:
    ...     precaudit.round_to(1.0, "fp12")
    ... except precaudit.PrecauditError as error:
    ...     print(type(error).__name__)
    UsageError
    """


class UsageError(PrecauditError, ValueError, TypeError, RuntimeError):
    """A call that cannot work as written: a wrong value, a wrong type or a wrong moment.

    The message says what to do instead:

    >>> import precaudit
    >>> precaudit.precision("fp12")
    Traceback (most recent call last):
        ...
    precaudit.errors.UsageError: unknown precision mode 'fp12'; choose from fp32, tf32, fp16, bf16
    """


class TraceFileError(PrecauditError, ValueError):
    """A trace file that cannot be read or written.

    >>> import tempfile, precaudit
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     precaudit.load(f"{folder}/missing.precaudit")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
        ...
    precaudit.errors.TraceFileError: cannot load ...missing.precaudit: there is no such file
    """


class RankError(PrecauditError, RuntimeError):
    """A rank that failed, died or did not take part.

    A rank is one process of a distributed job. `check_parallel` raises this if a rank that it started fails,
    and `trace` if another rank is not tracing. The message names the rank. A handler for `RuntimeError`, as
    used for torch's own distributed errors, catches it too:

    >>> import precaudit
    >>> issubclass(precaudit.RankError, RuntimeError)
    True
    """


class Unsupported(Exception):
    """Something cannot be checked. It never reaches the user: the message is listed as the reason."""


def describe(error: BaseException, own: type[Exception] = Unsupported) -> str:
    """What a trace or a report may say of an exception: its type, since its text may quote data or a key.

    Only the text of an `own` exception is given, which precaudit has written for that purpose.
    """
    return str(error) if isinstance(error, own) else type(error).__name__
