"""One piece of evidence: which row of the table of messages fits, where, and the facts that it names."""

from precaudit.diagnose.compare.doubts import Doubt
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.outcome import Message, Origin, Outcome
from precaudit.records.ops import Site


class Clue:
    def __init__(
        self,
        message: Message,
        origin: Origin | None = None,
        *,
        amplifier: Site | None = None,
        explains: bool = False,
        **facts: object,
    ) -> None:
        """A taint `explains` the gap if the programs are the same, and the shadows part by no more."""
        self.message, self.origin, self.facts = message, origin, facts
        self.amplifier, self.explains = amplifier, explains
        self.doubt = message.kind if isinstance(message.kind, Doubt) else None

    def in_words(self) -> Outcome:
        return self.message.at(self.origin, **self.facts)


def at_origin(message: Message, fork: Divergence) -> Clue:
    """With the place at which the programs part, and how they do."""
    origin, seen = origin_of(fork)
    return Clue(message, origin, seen=seen)
