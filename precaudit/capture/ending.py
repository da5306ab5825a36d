"""Ending a trace at a moment that no `with` block chose."""

from dataclasses import replace

from precaudit import _torch
from precaudit.capture.session import Session, beneath_users_modes
from precaudit.errors import describe
from precaudit.records.trace import TraceRecord


def is_abrupt(session: Session) -> bool:
    """Whether this is another thread than the traced one, or a signal's handler in the middle of an op."""
    return session.mode not in _torch.active_modes()


def end(session: Session, error: BaseException | None) -> TraceRecord:
    """An abrupt end is for a process that is about to die: it waits for no rank, and uninstalls nothing."""
    if not is_abrupt(session):
        with beneath_users_modes(session.mode):
            return session.stop(error)
    with session.observer.observing("end") as site:
        session.observer.end_step(site)
    return replace(session.record(), error=describe(error) if error else None)
