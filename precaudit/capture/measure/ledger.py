"""The measurements that wait for a flush, which turns them all into records at once."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from precaudit.capture.devices.staging import Staging
from precaudit.capture.measure.measurement import Measurement, samples_of, with_equal_numbers
from precaudit.capture.measure.samples import Sample
from precaudit.capture.measure.tally import tally
from precaudit.capture.scan.twins import Twins
from precaudit.capture.scan.whole import JUMP, Scanner
from precaudit.errors import Unsupported, describe
from precaudit.records.ops import OpRecord, Site
from precaudit.records.soundness import Soundness, soundness

_LONGEST_SENT = 1 << 17
"""A longer sample, as `exhaustive` takes them, gets its statistics on its own device."""

Notes = list[tuple[int, str, Any]]
"""What the scans add to the nodes: a key, the name of a field and its value."""


class Ledger:
    def __init__(self, twins: Twins, staging: Staging, unaudited: Callable[[Site, str], None]) -> None:
        self.staging, self.scanner, self._unaudited = staging, Scanner(twins, staging), unaudited
        self.unexplained: set[Any] = set()
        """The places at which an error has jumped on a GPU, when it was too late to look closer."""
        self._looked_at: set[Any] = set()
        """Those that have had their closer look since. Healthy ops amplify errors in every step."""
        self.clear()

    def clear(self) -> None:
        self._measurements: dict[Any, list[Measurement]] = defaultdict(list)
        self._samples: list[Sample] = []
        self._closer: list[Sample] = []
        self.nbytes = 0

    def add_measurement(self, measurement: Measurement) -> None:
        alike = measurement.targets, measurement.updates, measurement.was is None
        self._measurements[alike if measurement.setup.joins else measurement] += [measurement]
        self.nbytes += measurement.targets.nbytes

    def add_sample(self, sample: Sample) -> None:
        rows = sample.rows
        if not rows.is_cpu and sample.length <= _LONGEST_SENT:
            sample.rows = self.staging.take(rows)
        else:
            self.nbytes += rows.nbytes
            if not rows.is_cpu:
                self.staging.include(rows.device)
        self._samples.append(sample)

    def add_closer_look(self, sample: Sample) -> None:
        """A second measurement of a result, of all its elements. It replaces the first if it shows more."""
        self._closer.append(sample)
        self.nbytes += sample.rows.nbytes

    def flush(self) -> tuple[list[OpRecord], Notes]:
        """Call it once the staging has waited."""
        groups, samples, closer = self._measurements.values(), self._samples, self._closer
        self.clear()
        for measurements in chain.from_iterable(map(with_equal_numbers, groups)):
            try:
                samples += samples_of(measurements)
            except Exception as error:
                for measurement in measurements:
                    for entry in measurement.entries.values():
                        self._unaudited(entry.site, why_unchecked(error))
        ops = self._tally(samples)
        if closer:
            in_full = {op.node: op for op in self._tally(closer)}
            ops = [_more_telling(op, in_full.get(op.node)) for op in ops]
        return ops, self._notes(samples)

    def _tally(self, samples: list[Sample]) -> list[OpRecord]:
        try:
            with suppress(torch.OutOfMemoryError):
                return tally(samples)
            for sample in samples:
                sample.rows = sample.rows.cpu()
            return tally(samples)
        except Exception as error:
            for sample in samples:
                self._unaudited(sample.site, f"its statistics failed: {describe(error)}")
            return []

    def _notes(self, samples: list[Sample]) -> Notes:
        notes: Notes = [(s.node, "largest", s.growth.error.largest) for s in samples if s.growth]
        for sample in samples:
            growth = sample.growth
            if growth is None or growth.cleared or not (jump := sample.jump()):
                continue
            is_explained = growth.remeasured or growth.is_inherited()
            notes.append((sample.node, "jump", jump))
            notes.append((sample.node, "remeasured" if is_explained else "unexplained", True))
            if growth.remeasured:
                self._looked_at.add(sample.site.place)
            elif not is_explained:
                self.unexplained.add(sample.site.place)
        self.unexplained -= self._looked_at
        return notes


def _more_telling(sampled: OpRecord, whole: OpRecord | None) -> OpRecord:
    """The mark stays that of the sample, by which another run finds this result."""
    if whole is None or (soundness(whole) is Soundness.SOUND and whole.own.rel <= JUMP * sampled.own.rel):
        return sampled
    return replace(
        whole, mark=sampled.mark, symptoms=sampled.symptoms if sampled.symptoms.update else whole.symptoms
    )


def why_unchecked(error: Exception) -> str:
    """What to list for an op whose reference raised this."""
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate memory" in str(error):
        return "there was no memory for its shadow; trace with own_only=True, which keeps none"
    return f"its fp64 reference failed ({describe(error)})"
