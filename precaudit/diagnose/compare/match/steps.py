"""One step of two runs: lining up the calls of their models, and then their results."""

from precaudit.diagnose.compare.match import contexts, stages
from precaudit.diagnose.compare.match.alignment import Alignment, align, parts_of
from precaudit.diagnose.compare.match.outputs import Outputs
from precaudit.diagnose.compare.match.results import StepResults, with_floors
from precaudit.diagnose.compare.match.start import Start
from precaudit.diagnose.compare.match.state import compare_state


def compare_step(start: Start, step: int) -> StepResults:
    a, b = start.runs
    found = StepResults(step, Alignment())
    if not (a.summarised(step) or b.summarised(step)):
        found.alignment = alignment = Alignment(parts=(parts_of(a, step), parts_of(b, step)))
        if start.divided:
            found.skipped += stages.line_up(a, b, alignment)
        else:
            align(alignment)
            contexts.line_up(a, b, alignment)
    outputs = Outputs(a, b, found)
    outputs.compare_returned()
    compare_state(start, found)
    outputs.compare_watched()
    found.results = with_floors(found.results)
    return found
