"""One piece of evidence, and the reasons for which it can leave a comparison undetermined."""

from dataclasses import dataclass
from enum import Enum

from precaudit.diagnose.compare.outcome import Origin
from precaudit.records.comparison import Rerun
from precaudit.records.ops import Site

_IN_FP32 = "Compare the two programs in fp32, where the tolerance is tightest."
_SAME_DRAWS = "Decode greedily, or feed both runs the same tokens."
_ROUNDED_TENSOR = (
    "run {} uses a tensor that was rounded where the shadow could not see, and the gap is small enough to "
    "come from that"
)


class Doubt(Enum):
    """A reason and its remedy. `{}` stands for the clue's subject."""

    NOTHING_IN_COMMON = (
        "the traces have no result in common",
        "Trace the same model in both runs, or mark the values to compare with precaudit.watch(name, value).",
    )
    ENDED_EARLY = "the results in common agree, but run {} ended early", "Fix that error and trace again."
    UNCOMPARED = (
        "the results that were compared agree, but there is no way to compare {}",
        "Feed both runs the same inputs, or mark what matters with precaudit.watch(name, value).",
    )
    UNPLACED = (
        "the results that were compared agree, but {} could not be placed in the other run",
        "Cut each rank's shards from the same whole tensors that the other run has, in the same format.",
    )
    NOT_COPIED_BACK = (
        "the results that were compared agree, but {} after updating its optimizer's copy",
        "Copy the updated shards back into the model. If that happens later, end the step after it.",
    )
    NO_TRANSFERS = (
        "the results differ, and the traces are too old to show what each rank sent",
        "Trace both runs again with this release.",
    )
    OTHER_ENDINGS = (
        "the models' outputs agree, but the runs go on to compute different things from them",
        "Mark what matters, such as the generated tokens, with precaudit.watch(name, value).",
    )
    FEWER_UPDATES = (
        "the results in common agree, but {}",
        "Trace the same number of optimizer steps in both runs.",
    )
    HIDDEN_CALL = (
        "run {} calls a model inside a compiled function, and nothing that comes of that call is compared",
        "Pass what the function returns to precaudit.watch, in both runs.",
    )
    RAN_EAGERLY = (
        "run {} uses torch.compile, which was switched off for the trace, so its compiled kernels never ran",
        "Trace it with this release, outside precaudit.precision().",
    )
    OTHER_PATH = (
        "the bits are equal, but without a trace torch computes a part of run {} in another way",
        "Compare the bits of the untraced runs.",
    )
    OWN_ONLY = (
        "the bits differ, and a trace with own_only=True has no shadows to tell why",
        "Trace both runs without own_only.",
    )
    SUMMARISED = (
        "the runs agree in every step that was kept in detail, and differ in step {}, which is summarised",
        "Trace with more detailed_steps, or start both traces later from one checkpoint.",
    )
    EXTRA_STEP = (
        "run {} has a step that trains only another model, so from there on the runs' steps do not line up",
        "Leave that training out of the trace, or do it in both runs.",
    )
    ABANDONED = (
        "one run overwrites a model that the other never uses again, as when a new copy takes its place",
        "Refresh a target network in place in both runs, with load_state_dict.",
    )
    UNDEFINED = (
        "{} is not finite even in fp64, so there is nothing to compare",
        "Fix that first: the runs' findings say where it starts.",
    )
    FAINT = "the shadows of {} agree only barely, and those inside the model do not", _IN_FP32
    TOO_CLOSE = "the shadows of {} what fp64 rounding explains, which is too close to call", _IN_FP32
    PARTS = (
        "neither the mean nor the sum of the parts of {} fits",
        "Watch a value with one row for each example, or run backward so that gradients are compared.",
    )
    UNAUDITED = (
        "an op on the way to the results could not be audited, so neither its error nor its shadow is known",
        "Give the op an fp64 reference with precaudit.register_rule, or replace it with plain PyTorch in "
        "both runs.",
    )
    SUSPECT_KERNEL = (
        "a kernel of run {} is off by more than rounding usually explains, but not shown to cause the gap",
        "Watch that op's result in both runs, or run it in a wider format to see whether the gap goes.",
    )
    UNEXPLAINED = (
        "the error of run {} is far beyond its format's, and only samples of its ops were measured",
        "Measure every element of its ops.",
    )
    INPUTS = "the results differ, and {} cannot be shown to be the same", "Give both runs the same data."
    SAMPLED = "the draws differ, and rounding in their probabilities could have caused it", _SAME_DRAWS
    HOST_DRAW = (
        "the runs part after drawing different numbers that Python may have acted on",
        "Call torch.manual_seed with one seed just before both runs.",
    )
    ROUNDED_START = (
        "{}",
        "Cast the weights inside the trace. A state dict lacks the buffers that are not persistent.",
    )
    UNCHECKED_WEIGHT = (
        "{} may be the other run's weight quantised, which could not be checked",
        "If a reference does not help, quantise inside the trace.",
    )
    FOLDED = (
        "the weights differ, but run {} has further ones, which the other may hold folded or merged in",
        "Fold or merge them inside the trace, where the shadow follows. check_models sees a plain LoRA.",
    )
    QUANTISED = (
        "run {} quantises where the other does not, and that rounds its shadows too",
        "A reference lets the shadows skip that rounding.",
    )
    CLIPPED = (
        "the outputs agree, and the gradients part where a quantiser of run {} saturates",
        "A clamp passes no gradient to saturated values. Widen the scale, or compare the forward pass alone.",
    )
    ROUNDED_CONSTANT = _ROUNDED_TENSOR, "Give that number in the same way in both runs."
    ROUNDED_TABLE = _ROUNDED_TENSOR, "Create that tensor in the same way in both runs, or from fp64 values."
    ROUNDED_NUMBER = (
        "a number in one run was rounded where the shadow could not see, and the gap is small enough to "
        "come from that",
        "Give that number in the same way in both runs: as a Python float, or in an fp64 tensor.",
    )
    ROUNDED_SETTING = (
        "the gradients agree, and two differently written updates differ by no more than rounding one of "
        "their settings to fp32 would cause",
        "Use one implementation of the optimizer in both runs, or end both traces before the update.",
    )
    FORCED = (
        "rounding changed a choice that sets a shape, which voids the shadows from there on",
        "Make that choice in fp32 in both runs, or compare the two programs in fp32.",
    )
    TIE = (
        "the runs break an exact tie in different ways, and either choice is right",
        "Break ties alike in both runs, for example with sort(stable=True), and compare again.",
    )
    RELOADED = (
        "run {} seems to read its own results back from a file or from NumPy, where the shadow takes over "
        "their rounding",
        "End the trace before saving, and start another after loading.",
    )
    CHOICE = (
        "rounding changed a choice that then reached Python, and the runs part after it",
        "Keep the choice in tensors (torch.where, indexing by a tensor), or compare the programs in fp32.",
    )
    READ = (
        "the runs part after Python has read a rounded value of run {}, which may reach an op or a branch",
        "Keep that computation in tensors, so that the shadow can follow it.",
    )
    ARRAY = (
        "run {} hands values to code that the shadow cannot steer, such as NumPy, and the gap may come from "
        "their rounding",
        "Keep that computation in tensors, or hand it fp64 values, as with x.double().numpy().",
    )
    SKIPPED = (
        "run {} skipped an update, and from there on the runs cannot be compared",
        "A GradScaler skips steps by design. To compare beyond one, start it at a lower init_scale.",
    )
    CHAOTIC = (
        "the computation is chaotic: it magnifies even fp64's rounding until the shadows part",
        "Compare fewer steps or iterations, or restart both runs from one checkpoint.",
    )
    ILL_CONDITIONED = (
        "the computation amplifies rounding so much that even fp64 may not be enough",
        "Watch an earlier value instead: after fewer iterations, or before the terms cancel.",
    )


_CHOSEN_BY_ROUNDING = {
    Doubt.READ,
    Doubt.CHOICE,
    Doubt.FORCED,
    Doubt.SAMPLED,
    Doubt.SKIPPED,
    Doubt.ROUNDED_CONSTANT,
}
_MAY_FOLLOW_FROM_A_CHOICE = {
    Doubt.NOTHING_IN_COMMON,
    Doubt.UNCOMPARED,
    Doubt.FEWER_UPDATES,
    Doubt.INPUTS,
    Doubt.HOST_DRAW,
    Doubt.TOO_CLOSE,
    Doubt.PARTS,
    Doubt.RELOADED,
    Doubt.ROUNDED_NUMBER,
    Doubt.ROUNDED_TABLE,
    Doubt.ILL_CONDITIONED,
}
_ROUNDED_BEFOREHAND = {Doubt.ROUNDED_START, Doubt.UNCHECKED_WEIGHT, Doubt.QUANTISED}


def rerun_for(doubt: Doubt, *, rounding_chose: bool) -> Rerun | None:
    """The way of tracing again that can settle a doubt, if there is one.

    `rounding_chose` says that somewhere in either run, rounding changed a choice or reached Python.
    """
    if doubt in _CHOSEN_BY_ROUNDING or (rounding_chose and doubt in _MAY_FOLLOW_FROM_A_CHOICE):
        return Rerun.STEERED
    if doubt in _ROUNDED_BEFOREHAND:
        return Rerun.REFERENCE
    if doubt is Doubt.UNEXPLAINED:
        return Rerun.EXHAUSTIVE
    return None


@dataclass(frozen=True)
class Clue:
    doubt: Doubt
    subject: object = ""
    origin: Origin | None = None
    detail: str | None = None
    """What was seen at the origin."""
    amplifier: Site | None = None
    remedy: str | None = None
    """In place of the doubt's own."""
    explains: bool = False
    """For a taint: the shadows part by no more than it explains, and the programs are the same."""
