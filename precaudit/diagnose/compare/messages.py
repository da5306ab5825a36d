"""The words of a comparison. The code that finds the evidence picks a row, and gives it the facts.

A `Message` is a reason, what was seen, and a remedy. `outcome.Text` says how facts are written.
"""

from precaudit.diagnose.compare.doubts import Doubt
from precaudit.diagnose.compare.outcome import Message, Text
from precaudit.records.comparison import Rerun, Verdict

OPENINGS = {
    Verdict.IDENTICAL: "Identical",
    Verdict.REDUCTION_ORDER: "Rounding, not a bug",
    Verdict.REDUCED_PRECISION: "Rounding, not a bug",
    Verdict.DIFFERENT_INPUTS: "Not rounding",
    Verdict.DIFFERENT_RANDOMNESS: "Not rounding",
    Verdict.DIFFERENT_MATH: "Not rounding, but different mathematics",
    Verdict.UNDETERMINED: "Undetermined",
}
BY_THE_OPS = "Rounding, to judge by the ops"
_BY_ITSELF = "precaudit diff does that by itself, and so does precaudit.check_runs(a, b)."
RERUNS = {
    Rerun.STEERED: "To let the shadows make every choice, trace both runs with precaudit.trace(model, "
    f"steer=True) or precaudit run --steer. {_BY_ITSELF}",
    Rerun.EXHAUSTIVE: "Trace both runs with precaudit.trace(model, exhaustive=True) or precaudit run "
    f"--exhaustive. {_BY_ITSELF}",
    Rerun.REFERENCE: "For a verdict from the shadows, trace the rounded model with precaudit.trace(model, "
    "reference=original). check_models and precaudit diff do that by themselves, and so does "
    "precaudit.check_runs(a, b).",
}

# ---- What the traces lack

_AGREE_BUT = "the results that were compared agree, but "
ENDED_EARLY = Message(
    Doubt.UNRECORDED,
    "the results in common agree, but run {run} ended early",
    remedy="Fix that error and trace again.",
)
UNPLACED = Message(
    Doubt.UNRECORDED,
    _AGREE_BUT + "the {result.kind} {result.name} could not be placed in the other run",
    remedy="Cut each rank's shards from the same whole tensors that the other run has, in the same format.",
)
NOT_COPIED_BACK = Message(
    Doubt.UNRECORDED,
    _AGREE_BUT + "run {run} does not write {name} after updating its optimizer's copy",
    remedy="Copy the updated shards back into the model. If that happens later, end the step after it.",
)
NO_TRANSFERS = Message(
    Doubt.UNRECORDED,
    "the results differ, and the traces are too old to show what each rank sent",
    remedy="Trace both runs again with this release.",
)
HIDDEN_CALL = Message(
    Doubt.UNRECORDED,
    "run {run} calls a model inside a compiled function, and nothing that comes of that call is compared",
    remedy="Pass what the function returns to precaudit.watch, in both runs.",
)
RAN_EAGERLY = Message(
    Doubt.UNRECORDED,
    "run {run} uses torch.compile, which was switched off for the trace, so its compiled kernels never ran",
    remedy="Trace it with this release, outside precaudit.precision().",
)
OTHER_PATH = Message(
    Doubt.UNRECORDED,
    "the bits are equal, but without a trace torch computes a part of run {run} in another way",
    remedy="Compare the bits of the untraced runs.",
)
OWN_ONLY = Message(
    Doubt.UNRECORDED,
    "the bits differ, and a trace with own_only=True has no shadows to tell why",
    remedy="Trace both runs without own_only.",
)
SUMMARISED = Message(
    Doubt.UNRECORDED,
    "the runs agree in every step that was kept in detail, and differ in step {step}, which is summarised",
    remedy="Trace with more detailed_steps, or start both traces later from one checkpoint.",
)
NOTHING_IN_COMMON = Message(
    Doubt.UNCOMPARED,
    "the traces have no result in common",
    remedy="Trace the same model in both runs, or mark the values to compare with precaudit.watch(name, "
    "value).",
)
NOT_RECORDED = Message(
    Doubt.UNCOMPARED,
    "precaudit failed at some of its own work in a run, so that trace may lack a value",
    remedy="If memory ran out, trace a smaller batch. Otherwise this is a fault of precaudit's.",
)
UNCOMPARED = Message(
    Doubt.UNCOMPARED,
    _AGREE_BUT + "there is no way to compare {what}",
    remedy="Feed both runs the same inputs, or mark what matters with precaudit.watch(name, value).",
)
FEWER_UPDATES = Message(
    Doubt.UNCOMPARED,
    "the results in common agree, but a updates its parameters {a} times and b {b} times",
    remedy="Trace the same number of optimizer steps in both runs.",
)
PARTS = Message(
    Doubt.UNCOMPARED,
    "neither the mean nor the sum of the parts of {name} fits",
    remedy="Watch a value with one row for each example, or run backward so that gradients are compared.",
)

# ---- Kernels

UNAUDITED = Message(
    Doubt.KERNEL,
    "an op on the way to the results could not be audited, so neither its error nor its shadow is known",
    remedy="Give the op an fp64 reference with precaudit.register_rule, or replace it with plain PyTorch in "
    "both runs.",
)
UNAUDITED_GRAPH = UNAUDITED._replace(remedy="Run this part eagerly in both runs, to compare the rest.")
UNKNOWN_TORCH = UNAUDITED._replace(remedy="Upgrade precaudit, or use a release of torch that it supports.")
SUSPECT_KERNEL = Message(
    Doubt.KERNEL,
    "a kernel of run {run} is off by more than rounding usually explains, but not shown to cause the gap",
    "Its small elements are off by up to {ulps:.1e} ULP, which later ops may magnify: the run's results are "
    "off by {ours:.1e}, and the other run's by {theirs:.1e}.",
    "Watch that op's result in both runs, or run it in a wider format to see whether the gap goes.",
)
UNEXPLAINED = Message(
    Doubt.UNEXPLAINED,
    "the error of run {run} is far beyond its format's, and only samples of its ops were measured",
    "its results are off by {ours:.1e}, and the other run's by {theirs:.1e}",
    "Measure every element of its ops.",
)
UNCHECKED_JUMP = Message(
    Doubt.UNEXPLAINED,
    "the error of run {run} jumps in a few elements of one op, which its sample does not hold",
    "it grows {times:,.0f} times there: the op may amplify rounding, or be wrong in those elements",
    "Measure every element of its ops.",
)
HIDDEN_BY_A_MASK = UNCHECKED_JUMP._replace(
    reason="the error of run {run} jumps after a result whose huge elements, such as a mask, hide the others",
    seen="it grows {times:,.0f} times in the next op, and only a sample of this result was checked",
)
WRONG_KERNEL = Message(
    "wrong_kernel",
    "in run {run}, {place} is off by more than rounding can explain",
    opening="Not rounding, but a wrong kernel",
)
MISCOMPILED = WRONG_KERNEL._replace(kind="miscompiled", opening="Not rounding, but a miscompile")

# ---- Inputs and draws

SAME_DATA = "Give both runs the same data, then compare again."
SAME_STATE = "Save and load optimizer.state_dict() along with the model's."
INPUTS = Message(Doubt.INPUTS, "the results differ, and {what} cannot be shown to be the same")
RELOADED = Message(
    Doubt.INPUTS,
    "run {run} seems to read its own results back from a file or from NumPy, where the shadow takes over "
    "their rounding",
    "a new {node.dtype} tensor of shape {node.shape} has a result's bits",
    "End the trace before saving, and start another after loading.",
)
HOST_DRAW = Message(
    Doubt.INPUTS,
    "the runs part after drawing different numbers that Python may have acted on",
    remedy="Call torch.manual_seed with one seed just before both runs.",
)
OTHER_DRAWS = Message(
    None,
    "the random draws differ",
    "{op} draws other numbers{divided:?, as it must when the batch is divided}",
    "Call torch.manual_seed with one seed just before both runs; another device or dtype draws other numbers "
    "even then, so switch dropout off.",
)
REGROUPED_DRAWS = OTHER_DRAWS._replace(remedy="Switch dropout off to compare these runs.")
COMPILED_DRAWS = OTHER_DRAWS._replace(
    remedy="Compiled code has its own generator, which gives other numbers from the same seed. Set "
    "torch._inductor.config.fallback_random = True before compiling, and seed both runs alike."
)
OTHER_SHUFFLE = OTHER_DRAWS._replace(
    seen="{op} draws other numbers, by which Python picks the rows",
    remedy="Give the DataLoader its own seeded generator: every loader draws from the global one.",
)
ROUNDED_DRAWS = Message(
    None,
    "the random draws",
    "{op} draws in {a} in a and in {b} in b",
    "Draw in fp32 in both runs, and cast the result.",
)
MISFIT = Message(
    None,
    "the quantised weights and their originals",
    "{each.name}: {each.detail}",
    "Check the scale, its axis and the zero point with which this layer was quantised.",
)
OTHER_DATA = Message(
    None, "the data", "{name}, first read here, holds other values than the one in a", SAME_DATA
)
OTHER_STATE = OTHER_DATA._replace(reason="the starting optimizer states", remedy=SAME_STATE)
ROUNDED_SOURCE = "{name} is rounded in one run"
LEFT_IN_PLACE = OTHER_DATA._replace(seen="the model's rows are in another order, but {name} is not")
LEFT_GRADIENTS = Message(
    None,
    "the starting gradients",
    "only run {run} starts with gradients from before the trace",
    "Call zero_grad() before the backward pass.",
)
LEFT_STATE = OTHER_STATE._replace(
    seen="only run {run} starts with optimizer states from before the trace{name:?, such as {name}}"
)
OTHER_NUMBERS = OTHER_DATA._replace(
    seen="{op} takes numbers that may be data, and the other run does not take the same"
)
READ_BY_PYTHON = Text("{detail}, and Python reads it")
OTHER_ROWS = OTHER_DATA._replace(
    seen="a reads {a:,} rows, of which b has {in_b:,}; b reads {b:,}, of which a has {in_a:,}"
)
REPEATED_ROWS = OTHER_ROWS._replace(
    seen=OTHER_ROWS.seen + "; {repeats:,} of {label}'s rows are repeats",
    remedy="Give each rank its own rows (DistributedSampler; drop_last=True stops it from padding with "
    "repeats).",
)
OTHER_STEPS = OTHER_ROWS._replace(
    remedy="The runs divide the same work into different steps; call optimizer.step() at the same points in "
    "both."
)
ROUNDED_ROWS = OTHER_DATA._replace(
    seen="the rows are {a.dtype} in a and {b.dtype} in b, and are grouped differently"
)
OTHER_ARGUMENT = Message(None, "the model's arguments", "the argument {name} differs", SAME_DATA)
ROUNDED_ARGUMENT = OTHER_ARGUMENT._replace(seen="the argument {name} is rounded in one run")
LONE_ARGUMENT = OTHER_ARGUMENT._replace(seen="only run {run} passes the argument {name}")
BESIDE_TOKENS = OTHER_ARGUMENT._replace(seen="the tokens are the same, but the argument {name} differs")
FURTHER_TOKENS = OTHER_ARGUMENT._replace(seen="only run {run} reads some of the tokens of its call {call}")
OTHER_ELEMENTS = OTHER_ARGUMENT._replace(seen="the argument {name} or one beside it holds other values")
OTHER_PIECES = OTHER_ARGUMENT._replace(seen="b's pieces of the argument {name} do not make up a's")
UNLIKE_PIECES = OTHER_ARGUMENT._replace(
    seen="b's pieces of the argument {name} cannot be put together like a's"
)
OTHER_DOCUMENTS = OTHER_ARGUMENT._replace(
    seen="the documents that the position ids mark are not those of the other run"
)
OTHER_SHAPES = OTHER_ARGUMENT._replace(
    seen="{name} has shape {a:2} in a and {b:2} in b",
    remedy="Feed both runs rows of the same length, or slices of one tensor.",
)
OTHER_WEIGHTS = Message(
    None,
    "the starting weights",
    "{names} start{one:?s} from other values",
    "Seed both runs alike before the model is built, or load one state dict into both.",
)
REARRANGED_WEIGHT = OTHER_WEIGHTS._replace(seen="{name} holds the same numbers in another arrangement")
ROUNDED_WEIGHT = OTHER_WEIGHTS._replace(
    seen="{name} is {a.dtype} in a and {b.dtype} in b, and one is rounded"
)
OTHER_TENSORS = OTHER_WEIGHTS._replace(seen="a has {a} where b has {b}, with other values")
OTHER_SHARDS = OTHER_WEIGHTS._replace(
    seen="the pieces of {name} do not hold the other run's values",
    remedy="Build the whole model from one seed or state dict, and cut each rank's shards from that.",
)
LOST_SHARDS = OTHER_SHARDS._replace(seen="{name} of run {run} was not found in the other run")
LOST_FLAT_COPY = OTHER_SHARDS._replace(
    seen="what the optimizers of run {run} hold was not found in the other run"
)
ROUNDED_SHARDS = OTHER_WEIGHTS._replace(
    seen="{name} may be rounded in one run",
    remedy="Give both runs the same rounded values, or cast them inside the trace.",
)
SHARED_STORAGE = Message(
    None,
    "the storages that the starting weights share",
    "{name} shares its storage with {other} only in run {run}",
    "Copy with copy.deepcopy, or with load_state_dict without assign=True. An update of one tensor changes "
    "all that share its storage.",
)
OTHER_INPUTS = Message(None, "{what} differ")
BARELY_DIFFERENT = Message(
    None,
    "{what} differ by only {gap:.1e}, as rounding in their preparation can cause",
    opening="Different inputs",
)

# ---- Rounding that reached the shadows. Some have no remedy but steering: their line may be in a library.

FLIPS = Text("Rounding changed {node.flips:,} of {size:,} choices of {node.site.op} in run {run}.")
RESIZED = Text("Rounding changed the size of {op}'s result.")
FORCED = Message(
    Doubt.CHOICE, "rounding changed a choice that sets a shape, which voids the shadows from there on"
)
CHOICE = Message(
    Doubt.CHOICE, "rounding changed a choice that then reached Python, and the runs part after it"
)
READ = Message(
    Doubt.CHOICE,
    "the runs part after Python has read a rounded value of run {run}, which may reach an op or a branch",
    "Python is given a value whose error is {error:.1e}",
)
UNSTEERABLE = (
    "Keep the choice in tensors (torch.where, indexing by a tensor), or compare the programs in fp32."
)
ARRAY = READ._replace(
    kind=Doubt.AMBIGUOUS,
    reason="run {run} hands values to code that the shadow cannot steer, such as NumPy, and the gap may come "
    "from their rounding",
    remedy="Keep that computation in tensors, or hand it fp64 values, as with x.double().numpy().",
)
SAMPLED = Message(
    Doubt.CHOICE,
    "the draws differ, and rounding in their probabilities could have caused it",
    OTHER_DRAWS.seen,
    "Decode greedily, or feed both runs the same tokens.",
)
SKIPPED = Message(
    Doubt.CHOICE,
    "run {run} skipped an update, and from there on the runs cannot be compared",
    "Run {run}'s GradScaler skipped step {step}, because its scaled gradients overflowed.",
    "A GradScaler skips steps by design. To compare beyond one, start it at a lower init_scale.",
)
ROUNDED_TABLE = Message(
    Doubt.ROUNDED_CONSTANT,
    "run {run} uses a tensor that was rounded where the shadow could not see, and the gap is small enough to "
    "come from that",
    "a {format} tensor of shape {shape} that the other run does not have",
    "Create that tensor in the same way in both runs, or from fp64 values.",
)
ROUNDED_SCALAR = ROUNDED_TABLE._replace(
    kind=Doubt.CHOICE, remedy="Give that number in the same way in both runs."
)
ROUNDED_NUMBER = Message(
    Doubt.ROUNDED_CONSTANT,
    "a number in one run was rounded where the shadow could not see, and the gap is small enough to come "
    "from that",
    remedy="Give that number in the same way in both runs: as a Python float, or in an fp64 tensor.",
)
ROUNDED_LITERAL = ROUNDED_NUMBER._replace(
    seen="the kernel has a constant with only the digits that fp32 needs",
    remedy="Write that constant with 17 digits, or name the kernel's reference with register_rule.",
)
BELOW_ONE_ROUNDING = Text(
    "The shadows are {gap:.1e} apart, which is less than one rounding to fp32. It starts at a constant that "
    "one run has rounded, at {site}: {seen}. A bug that changes the results by less than that would not show."
)
ROUNDED_START = Message(
    Doubt.ROUNDED_START,
    "{what} are rounded in one run, which voids the shadows, and {obstacle}",
    remedy="Cast the weights inside the trace. A state dict lacks the buffers that are not persistent.",
)
ROUNDED_STATE = ROUNDED_START._replace(
    kind=Doubt.ROUNDED_STATE, remedy="Save and load the optimizer's state in the format in which it is kept."
)
UNLIKE_DATA = "the data or the random draws cannot be shown to be the same"
UNLIKE_OPS = "the runs execute different ops or slices"
TOO_FAR = "the results differ by more than that usually causes"
SAME_PROGRAM = Text("the program is the same, and {what} of one run are the other's rounded to {format}")
ROUNDED_BEFORE = "They were rounded before the trace began."
VOIDED = Text(
    "{why} That voids the shadows, so the verdict rests on both runs executing the same ops with the same "
    "arguments."
)
UNCHECKED_WEIGHT = Message(
    Doubt.ROUNDED_START,
    "{each.name} of run {each.run} may be the other run's weight quantised, which could not be checked",
    "{each.detail}",
    "If a reference does not help, quantise inside the trace.",
)
QUANTISED_TWICE = Message(
    Doubt.ROUNDED_START,
    "{each.name} has other {each.format} levels in each run, which may or may not come from one original",
    "{each.detail}",
    "Compare each quantised model with the original.",
)
LOSS_OF = Text(
    "{name} is rounded to {format}{each.error:? with an error of {each.error:.1e}}"
    "{each.saturated:?, and {each.saturated:.1%} of it saturated}"
)
QUANTISED = Message(
    Doubt.ROUNDED_START,
    "run {run} quantises where the other does not, and that rounds its shadows too",
    remedy="A reference lets the shadows skip that rounding.",
)

# ---- Limits of fp64, and programs that leave it open

_IN_FP32 = "Compare the two programs in fp32, where the tolerance is tightest."
TOO_CLOSE = Message(
    Doubt.CONDITIONING,
    "the shadows of {name} differ by {excess:.2g} times what fp64 rounding explains, which is too close "
    "to call",
    remedy=_IN_FP32,
)
ILL_CONDITIONED = Message(
    Doubt.CONDITIONING,
    "the computation amplifies rounding so much that even fp64 may not be enough",
    "where the shadows part, a real value is already off by {error:.0%}",
    "Watch an earlier value instead: after fewer iterations, or before the terms cancel.",
)
NOISY_UPDATE = ILL_CONDITIONED._replace(
    seen="the gradients agree, and each run's update is as far from its own shadow as the shadows are apart"
)
ROOT_OF_NOISE = ILL_CONDITIONED._replace(
    seen="a root is taken of what is zero but for rounding, which halves the digits of fp64 too"
)
CANCELLED = ILL_CONDITIONED._replace(
    seen="the gap is within fp64's rounding of the values, up to {largest:.1e}, that it comes from"
)
SWALLOWED = Message(
    Doubt.AMBIGUOUS,
    "a query whose keys are all masked reaches a result, and the runs mask with different lowest floats",
    "the mask of run {run} swallows that row's scores even in fp64, and fp16's lowest float does not",
    "Keep such queries out of the results. After left padding, ignore the first real token's label too.",
)
CHAOTIC = Message(
    Doubt.AMBIGUOUS,
    "the computation is chaotic: it magnifies even fp64's rounding until the shadows part",
    "the shadows' gap grows from fp64's own rounding to {gap:.1e}, with no op at which it leaps",
    "Compare fewer steps or iterations, or restart both runs from one checkpoint.",
)
FAINT = Message(
    Doubt.AMBIGUOUS,
    "the shadows of {name} agree only barely, and those inside the model do not",
    "the shadows of {inside} are {gap:.1e} apart",
    _IN_FP32,
)
UNDEFINED = Message(
    Doubt.AMBIGUOUS,
    "{name} is not finite even in fp64, so there is nothing to compare",
    remedy="Fix that first: the runs' findings say where it starts.",
)
TIE = Message(
    Doubt.AMBIGUOUS,
    "the runs break an exact tie in different ways, and either choice is right",
    "{node.ties:,} of the values that {node.site.op} ranks are tied with the next",
    "Break ties alike in both runs, for example with sort(stable=True), and compare again.",
)
OTHER_ENDINGS = Message(
    Doubt.AMBIGUOUS,
    "the models' outputs agree, but the runs go on to compute different things from them",
    remedy="Mark what matters, such as the generated tokens, with precaudit.watch(name, value).",
)
EXTRA_STEP = Message(
    Doubt.AMBIGUOUS,
    "run {run} has a step that trains only another model, so from there on the runs' steps do not line up",
    "step {step} of run {run} updates {name}, and nothing that run {other} has",
    "Leave that training out of the trace, or do it in both runs.",
)
ABANDONED = Message(
    Doubt.AMBIGUOUS,
    "one run overwrites a model that the other never uses again, as when a new copy takes its place",
    "run {run} does not use {name} after step {step}",
    "Refresh a target network in place in both runs, with load_state_dict.",
)
FOLDED = Message(
    Doubt.AMBIGUOUS,
    "the weights differ, but run {run} has further ones, which the other may hold folded or merged in",
    "{detail}, and only {run} has {names}",
    "Fold or merge them inside the trace, where the shadow follows. check_models sees a plain LoRA.",
)
CLIPPED = Message(
    Doubt.AMBIGUOUS,
    "the outputs agree, and the gradients part where a quantiser of run {run} saturates",
    remedy="A clamp passes no gradient to saturated values. Widen the scale, or compare the forward pass "
    "alone.",
)
ROUNDED_SETTING = Message(
    Doubt.AMBIGUOUS,
    "the gradients agree, and two differently written updates differ by no more than rounding one of their "
    "settings to fp32 would cause",
    remedy="Use one implementation of the optimizer in both runs, or end both traces before the update.",
)

# ---- Causes of different mathematics

NO_CAUSE = Message(
    None,
    "the gap would remain in exact arithmetic",
    remedy="Compare what the two runs compute at that line; everything it reads from other modules agrees.",
)
SOMEWHERE = NO_CAUSE._replace(
    remedy="Compare the two versions of that stretch. To narrow it, watch a value inside it in both runs."
)
OTHER_ARGUMENTS = Message(
    "different_arguments", "an op has other arguments", remedy="Pass the same arguments in both runs."
)
OTHER_UPDATES = "the updates of the parameters differ"
ONLY_THE_UPDATES = "the gradients agree, but the optimizers make other updates of them"
SAME_SETTINGS = "Give those parameters the same settings in both runs: compare param_groups and schedules."
TRAIN_AGAINST_EVAL = Message(
    "train_eval_mode",
    "one run is in eval mode where the other trains",
    "{module} is in eval mode in {evaluating} and in train mode in {training}",
    "Call model.train() or model.eval() alike in both runs.",
)
STALE_WEIGHTS = Message(
    "stale_autocast_weights",
    "run {run} computes with weights from before the last update",
    "it reads a {cast.dtype} copy of {name} that was made in step {cast.site.step}",
    "Autocast keeps its copies of the weights until its outermost block ends. Wrap only each forward pass in "
    "it, or pass cache_enabled=False.",
)
UNSYNCHRONISED = Message(
    "replicas_differ",
    "the ranks of run {run} do not hold the same {result.kind}s",
    "the {result.kind} {result.name} on rank {ranks:4} is not that of rank {first}",
    "The gradients were not synchronised, or changed afterwards on some ranks. Call the DDP wrapper itself, "
    "not its .module, and run the last backward pass of a step outside no_sync().",
)
UNSUMMED = UNSYNCHRONISED._replace(
    seen=UNSYNCHRONISED.seen + "{adds_up:?, and the copies add up to the other run's}",
    remedy="All-reduce this gradient over the ranks that hold a copy, or those drift apart.",
)
UNEQUAL_UPDATES = UNSYNCHRONISED._replace(
    seen=UNSYNCHRONISED.seen + "{stale:?; rank {stale:4} never writes it}",
    remedy="Give every rank the updated parameter, or the same update: the same optimizer, settings and "
    "schedule.",
)
NOT_ZEROED = Message(
    "gradients_not_zeroed",
    "run {run} adds its gradients to those of the step before",
    "in step {step}, its gradients are the other run's plus its own of step {before}",
    "Call optimizer.zero_grad() before each backward pass.",
)
_FACTOR = "{every:?every gradient}{names:?the gradient of {names}} of b is that of a times {factor}"
_DETAIL = "{detail:?; {detail}}"
GRADIENT_SCALE = Message(
    "gradient_scale",
    "the gradients differ by one constant factor",
    _FACTOR + _DETAIL,
    "Look for a loss or a gradient that only one run multiplies, divides or clips.",
)
SCALED_BY_RANKS = GRADIENT_SCALE._replace(
    seen=f"{_FACTOR} (the ratio of the world sizes){_DETAIL}",
    remedy="DDP and FSDP average the ranks' gradients. Use a mean loss, or multiply a summed one by the "
    "world size; do not divide by it again, and divide after an all-reduce of your own.",
)
SCALED_BY_PARTS = GRADIENT_SCALE._replace(
    seen=f"{_FACTOR} (the ratio of the numbers of micro-batches){_DETAIL}",
    remedy="Divide each micro-batch's mean loss by the number of micro-batches, once, and leave a summed "
    "loss as it is. A pipeline's schedule may do that too (scale_grads).",
)
SCALED_BY_A_GROUP = GRADIENT_SCALE._replace(
    seen=f"{_FACTOR} (the size of a group of ranks){_DETAIL}",
    remedy="Average over the ranks that read other rows, and sum over those that hold other parts of the "
    "model.",
)
SCALED_BY_SCALER = GRADIENT_SCALE._replace(
    seen=f"{_FACTOR} (the loss scale){_DETAIL}",
    remedy="Call scaler.unscale_(optimizer) before using the gradients, and scaler.step(optimizer) to "
    "update.",
)
DOUBLED_REDUCTION = Message(
    "doubled_reduction",
    "run {run} divides a watched value by its number of ranks too few times",
    "its {name} is the other run's times {factor}",
    "After an all-reduce, divide a sum of means by the world size once, and a sum of sums never.",
)
AVERAGED_REDUCTION = DOUBLED_REDUCTION._replace(
    kind="averaged_reduction",
    reason="run {run} divides a watched value by its number of ranks too many times",
)
EXTRA_FORWARD = Message(
    "buffers_updated_twice",
    "run {run} updates its buffers more often",
    "updates of {name} in this step: {a} in a, {b} in b",
    "An extra forward pass in train mode updates the buffers too; run it after model.eval().",
)
RECOMPUTED = EXTRA_FORWARD._replace(
    remedy="Checkpointing runs the forward pass again, and its buffer updates with it. Keep such layers "
    "out of the checkpointed part, or set their momentum to 0 while it recomputes."
)
FROZEN = Message(
    "frozen_parameters",
    "run {run} freezes parameters that the other run trains",
    "requires_grad is False for {names}",
    "Freeze the same parameters in both runs.",
)
DETACHED = Message(
    "detached_graph",
    "the backward pass of run {run} stops early",
    "no gradient reaches {names} in {run}",
    "Look there for a .detach(), .data, torch.no_grad() or reentrant checkpoint.",
)
IDLE_STAGE = DETACHED._replace(
    seen="rank {rank} runs no backward pass, so no gradient reaches {names}",
    remedy="Unless that stage is frozen, send it the gradient of its output, and run backward there.",
)
FAULTY_CACHE = Message(
    "faulty_cache",
    "the runs part at position {position}, which run {run} decodes from its cache",
    "call {call} of run {run} is the first to differ{boundary:?, at {boundary}}"
    "{lost:?; it reads nothing that earlier calls computed}" + _DETAIL,
    "Check what that module stores in the cache and reads back, and the positions and the mask that it uses "
    "for a new token.",
)
_WHOLE_COUNT = "Sum the loss in each part, and divide by the count over the whole batch"
UNEQUAL_PARTS = Message(
    "unequal_loss_weights",
    "the loss is a mean of means over parts with unequal counts, which weighs their elements unequally",
    "a divisor of {a:8} in a against {b:8} in b",
    _WHOLE_COUNT + ", taken before the loop: loss = summed_loss / (all_labels != -100).sum().",
)
UNEQUAL_RANKS = UNEQUAL_PARTS._replace(
    remedy=_WHOLE_COUNT + ": count = (labels != -100).sum(); dist.all_reduce(count); loss = summed_loss * "
    "world_size / count. The world size undoes the averaging of the gradients."
)
BATCH_STATISTICS = Message(
    "per_shard_batch_statistics",
    "statistics over the batch are taken on each part of it separately",
    "{split:?it sees {a:4} rows at a time in a, and {b:4} in b}"
    "{dealt:?the rows are dealt to other parts in b than in a}{running:?; {running} differ too}",
    "Compute this statistic over the whole batch (all-reduce its sums), or within each row.",
)
BATCH_NORM = BATCH_STATISTICS._replace(
    remedy="Across ranks, convert the model with SyncBatchNorm.convert_sync_batchnorm. DataParallel and "
    "gradient accumulation cannot share statistics: use DDP, or GroupNorm or LayerNorm."
)
CLIPPED_PARTS = Message(
    "clipped_before_sum",
    "run {run} clips the gradients before all parts of the batch have been added up",
    "in {run}, the result of {op} goes into a later sum of gradients",
    "Clip once: after the last backward pass of the step, and after any all-reduce of your own.",
)
CLIPPED_SHARDS = Message(
    "clipped_per_shard",
    "run {run} takes the norm of the gradients over a part of them",
    "the norm covers {counts[0]} tensors in a, and {counts[1]} in b",
    "Clip all parameters by one norm. Across shards, add up the squares of their norms first.",
)
DISCARDED_PARTS = Message(
    "discarded_gradients",
    "run {run} throws away the gradients of some parts of the batch",
    "{lost} of its {passes} backward passes do not reach the final gradients",
    "Call optimizer.zero_grad() once for each step, outside the loop over micro-batches.",
)
CLIPPED_BY_ANOTHER_NORM = Message(
    "clipped_per_shard",
    "run {run} does not take the norm of the gradients over each of them once",
    "every gradient of b is that of a times {factor:.6g}, after a norm was taken of them",
    "Count each element once in the norm: every shard, and only one copy of what is replicated.",
)
CLIPPED_ON_EACH_RANK = CLIPPED_BY_ANOTHER_NORM._replace(
    seen="each rank scales its gradients by a norm of its own",
    remedy="Add up the squares of the ranks' norms first, counting replicated parameters once.",
)
MISSING_SUM = Message(
    "missing_reduction",
    "the ranks of run {run} each go on with their own part of a sum",
    "{what} on ranks {ranks:4} adds up to the other run's{bias:?, apart from {bias}, which each has added}, "
    "and no collective adds it",
    "All-reduce or reduce-scatter this result, and add any bias afterwards.",
)
MISSING_SUM_BACKWARD = MISSING_SUM._replace(
    remedy="All-reduce this gradient in the backward pass, as a column-parallel layer does for its input."
)
BIAS_ON_EVERY_RANK = Message(
    "bias_on_every_rank",
    "every rank of run {run} adds the whole bias to its part of a sum",
    "summed over the ranks, {formula.crossing.what} holds {formula.bias.name} {formula.terms} times",
    "Add the bias after the ranks' parts have been summed, or on one rank only.",
)
SUMMED_TWICE = Message(
    "doubled_reduction",
    "run {run} sums over its ranks what each of them already has in full",
    "{formula.crossing.what} is {formula.terms} times the other run's{bias:?, apart from {bias}}",
    "Reduce each value once. If a sum's result is used alike on all ranks, its backward is the identity.",
)
COPIES_SUMMED = SUMMED_TWICE._replace(seen="its {ranks} ranks all give it the same values")
AVERAGED_SUM = Message(
    "averaged_reduction",
    "run {run} averages the ranks' parts of a sum",
    "{formula.crossing.what} is 1/{formula.terms} of the other run's{bias:?, apart from {bias}}",
    "Add the parts up. Only gradients of different rows are averaged, and only under a mean loss.",
)
SHARD_STATISTICS = Message(
    "per_shard_statistics",
    "each rank of run {run} normalises over its own shard",
    "it covers {shard} elements at a time in {run}, and {whole} in {other}",
    "All-reduce the sums that it is made of, or gather that dimension first.",
)
MISPLACED = Message(
    "misplaced_elements",
    "a module returns the right numbers in another order",
    "{what} has the same norms in both runs, but not the same element in each place",
    "Check the order in which shards are gathered or scattered, and that each permutation is undone.",
)
NOT_SEPARATED = Message(
    "documents_not_separated",
    "in the packed rows of run {run}, a document depends on those before it",
    "the first document of each row agrees, and later ones differ from this attention on",
    "Give attention a block-diagonal mask, or the documents' lengths. transformers derives those from "
    "position_ids only if it gets no attention_mask and no cache.",
)
SHIFTED_POSITIONS = Message(
    "shifted_positions",
    "padding in front of the tokens shifts their positions in run {run}",
    "positions are counted from the start of a row, which has up to {pads} pads in front",
    "Pass position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), or pad on the right.",
)
NON_ADDITIVE = Message(
    "non_additive_backward",
    "a backward pass is not additive, so the parts' gradients do not add up to the whole batch's",
    remedy="Make that backward linear in its incoming gradient and local to each row, or apply it after the "
    "gradients are summed.",
)

# ---- Rounding

_SAME_MATH = "the mathematics is the same, and "
SAME_BITS = "every compared result has the same bits"
REORDERED = Message(
    None,
    "the mathematics and the formats are the same, and only the order of operations differs",
    "the bits are first seen to part here{measured:?, in an op whose own error is {op.own.ulp_median:.2g} "
    "ULP at the median}" + _DETAIL,
    "Equal bits need the same batch sizes, kernels, thread counts and world size.",
)
NARROWER = Message(
    None,
    _SAME_MATH + "run {run} computes in {narrow} where the other uses {wide}",
    "{narrow} in {run} against {wide}{hidden:?, although the result is fp32}",
    "If the gap matters, precaudit.advise finds the few modules to keep in fp32.",
)
NARROWER_OP = NARROWER._replace(remedy="If the gap matters, make this op compute in {wide} in both runs.")
NARROWER_PRODUCT = NARROWER._replace(
    remedy="For fp32 arithmetic, set torch.backends.cuda.matmul.fp32_precision and "
    "torch.backends.cudnn.conv.fp32_precision to 'ieee'."
)
EXTRA_CAST = Message(
    None,
    _SAME_MATH + "run {run} rounds a value to {narrow} that the other keeps in {wide}",
    "only {run} casts it to {narrow}",
    "If the gap matters, keep this value in {wide}.",
)
NARROW_SUM = Message(
    None,
    _SAME_MATH + "a kernel of run {run} adds up in {format}",
    "its own error is {error:.1e}, more than any order of fp32 additions explains",
    "If the gap matters, give this kernel an fp32 accumulator.",
)
STARTS_ROUNDED = Message(
    None,
    _SAME_MATH + "run {run} starts from values that were rounded to {format}",
    "{loss}; no tensor loses more",
    "If the gap matters, keep the layers that lose most in a wider format.",
)
QUANTISES = STARTS_ROUNDED._replace(reason=_SAME_MATH + "run {run} quantises to {format}")
FUSED_KERNEL = Message(
    None,
    _SAME_MATH + "a kernel of run {run} rounds to {format} at other points than its reference",
    remedy="If the gap matters, keep the intermediates in fp32 in both runs.",
)
FUSED_GRAPH = Message(
    None,
    _SAME_MATH
    + "run {other} rounds to {format} after every op, where the compiled kernels of run {run} keep "
    "intermediates in fp32",
    remedy="To round as eager code does, set torch._inductor.config.emulate_precision_casts = True.",
)
_EXPLAINED = ", and rounding explains up to {fused.allowed:.1e}"
KERNEL_GAP = Text("{fused.result} of the kernel is {fused.gap:.1e} apart from its reference" + _EXPLAINED)
GRAPH_GAP = Text(
    "{fused.result} of the compiled graph is {fused.gap:.1e} apart from the same ops run eagerly" + _EXPLAINED
)
BLIND_SPOT = Text("A fault of a compiled graph or custom kernel could pass for rounding below {allowed:.1e}.")
PADDING = Message(
    None,
    "the runs differ only at padded positions, which reach no compared loss or kept output",
    "{first:?the padded positions, from {first} on}",
    "Keep padded positions out of every loss and result: kernels may put anything there.",
)
NOTHING_NARROWER = "No op of either run used TF32 or any other format narrower than fp32."
BEYOND_A_BOUND = Text("An op in {module} is beyond its error bound: see the runs' findings.")
WITHIN_BOUNDS = Text("In {module}, every op that has an error bound is within it.")
OTHER_OPS = Text("{merged:?b merges the batch statistics of its parts: }a runs {a} where b runs {b}")
WHOLE_ULPS = Text(
    "Differences are whole numbers of ULPs, which is why the same few recur: in the {result.kind} "
    "{result.name}, {count} of {size} elements differ, by {median:.0f} ULP at the median."
)
AMPLIFIED = Text(
    "The optimizer amplified it: the gradients are {before:.1e} apart, but {name} is {after:.1e} apart after "
    "step {step}. Dividing by a gradient's own size turns the noise around a true zero into a full step."
)
SATURATES = Message(
    None,
    "{share} of the values saturate at {place}",
    remedy="Calibrate its scale and zero point on values like these.",
    opening="{opening}, but harmful in {who}",
)
HAS_A_FINDING = SATURATES._replace(reason="{harm} at {place}")
IDENTICAL_WITH_A_FINDING = HAS_A_FINDING._replace(opening="{opening}, but with a problem in {who}")
LARGE = Message(
    None,
    "the results differ by {size}",
    remedy="If that matters, use a wider format in {who}; precaudit.budget shows in which modules.",
    opening="{opening}, but large in {who}",
)
LARGE_AFTER = LARGE._replace(remedy="If that matters, compute the inputs of {place} in a wider format.")

# ---- Remarks

HIDDEN_BY_ROUNDING = Text(
    "The shadows of {names} differ: the runs compute different things, and rounding hides it."
    "{site:? It {starts} at {site}: {seen}.}"
)
PROVES_NOTHING = Text("The shadows of {names} differ, which proves nothing: {reason}.")
OTHER_LOSS = Text(
    "The {name} differs in step {step}: {a:.7g} in a and {b:.7g} in b, summed over its calls. No gradient "
    "shows that, so it is a detached term, a scale that is undone later, or a stand-in for the loss. To have "
    "a loss decide the verdict, pass it to precaudit.watch."
)
SAME_ROWS = Text(
    "Both runs read the same rows{shuffled:?, in another order}: {a:4} at a time in a, {b:4} in b."
)
BY_TOKENS = Text(
    "The model's calls ({counts[0]} in a, {counts[1]} in b) were lined up by their tokens. Each position was "
    "compared where a run first computes it."
)
COMBINED = Text(
    "Run {run} has {count} values of {result.name}{numbers:? ({numbers:4})}, one for each part of the batch; "
    "their {result.combined} agrees with the other run."
)
EQUAL_REPLICAS = Text("The gradients have the same bits on all {run.ranks} ranks of run {run}.")
SET_ASIDE = Text(
    "The shadows of {first.name} are {first.gap:.1e} apart already, which is too little to account for the "
    "gap of {gap:.1e} and was set aside."
)
ONLY_PADDING = "The model's outputs themselves differ only at padded positions."
ONLY_OUTPUTS = (
    "Only the model's outputs differ, and every other result of that step agrees: the difference may lie in "
    "elements that nothing uses, or be too small to change a token."
)
ONLY_GRADIENTS = "The parameters agree after that step's update, although the gradients do not."
NOT_LINED_UP = (
    "The two runs' model calls could not be lined up, so the origin is only the first op in which their "
    "programs differ, which may be a harmless one."
)
FAINT_FROM_A_CONSTANT = Text(
    "The shadows are {gap:.1e} apart, which is within their tolerance but more than healthy runs show. It "
    "starts at a constant that one run has rounded, at {site}."
)
ORIGINS_RANK = Text(
    "The origin is on rank {rank}{alone:? alone}{others:?, and rank{several:?s} {others:4} ran that op too}."
)
ORDER_UNCHECKED = Text("The order of the elements of {names} cannot be checked. A wrong one shows later.")
REARRANGED = Text(
    "Run b keeps the numbers of a's {a:4} in {b:4}, arranged otherwise. Their order cannot be checked: a "
    "weight that is fused, permuted or transposed wrongly would show here too."
)
LONE_TENSORS = Text("Run {run} reads {names} here, which the other run lacks.")
MAY_FADE = Text(
    "Inside the model, the shadows of {name} are {gap:.1e} apart. The runs may compute different things "
    "there, or real rounding may have reached the shadows."
)
FADES = Text(
    "Inside the model the runs compute different things: the shadows of {name} are {gap:.1e} apart. That "
    "fades before it reaches a result, as a factor does before a norm."
)
UNREDUCED = Text(
    "One rank's {names} does not agree with the other run, only the sum or mean over the ranks. If each rank "
    "should hold the whole value, an all-reduce is missing or wrong."
)
OVERFLOWED = Text("In run {run}, {names} overflowed or became NaN; its findings say where.")
EMULATED = Text("Run {run} emulated {modes:4} on the CPU.")
ENDED_WITH = Text("Run {run} ended early with {run.first.error}")
ONE_RANK = Text("Run {run} is rank {run.first.rank} alone, of {run.first.world_size}.")
NOT_FINITE = Text("Not finite even in fp64: {names}.")

# ---- Windows of long runs, and resumed runs

BEGINS_EARLIER = Text(
    "Undetermined: the gradients of step {start} agree, but the trace of run {run} begins before the model's "
    "call, at which the other's window opens, so what follows cannot be lined up."
)
FROM_THE_CALL = "Begin that trace at its first training call, after the batch is prepared and any evaluation."
RESUMED = Text(
    "Run {run} starts with the weights that the other run has at step {start:,}, so its first steps were "
    "compared with that window. The steps here have the other run's numbers."
)
RANDOM_STATE = (
    "Save the generators' states, such as torch.get_rng_state(), in the checkpoint, and restore them."
)
SCHEDULER_STATE = "Restore the state_dict() of the scheduler and of the optimizer, which hold these settings."
PLACE_IN_THE_DATA = (
    "Restore the place in the data: save the loader's state, as torchdata's StatefulDataLoader can, or skip "
    "the batches that were read before the checkpoint, in the same shuffled order."
)
LOST_SCALER = Text(
    "The GradScaler of run {run} was not restored: at step {step:,} its scale is {ours:g}, and the other "
    "run's {theirs:g}. They may skip different steps. Save and load scaler.state_dict()."
)
FROM_ONE_CHECKPOINT = Text(
    "Save one run's model, optimizer and random state at step {start:,}. Start both runs from that "
    "checkpoint, on the same batches, and trace them from their first step."
)
DRIFTED = Text(
    "The runs had drifted apart before the window: they reach step {start:,} with other weights, and "
    "rounding in the earlier steps would do that as well as a bug."
)
DRIFTED_LATER = Text(
    "By step {start:,} the runs have drifted apart, so nothing from there on could be compared. "
    + FROM_ONE_CHECKPOINT
)
LONE_WINDOWS = Text("Only run {run} has the {windows}; the other may have ended sooner.")
LATER_ERROR = Text("But run {run} has an error of the kind {error.kind} later, in step {error.site.step:,}.")
NO_COMMON_WINDOW = Text("Undetermined: the runs have no traced step in common; {a} and {b}.")
SAME_START = (
    "Trace both runs with the same start, at a step that both reach. Against a resumed run, start the window "
    "at the step of its checkpoint."
)

# ---- What was not compared

LATER_STEPS = Text("the steps of run {run} from {step} on, which the other run does not have")
SUMMARISED_STEPS = Text(
    "steps {first} to {last} of run {run}, which are summarised, apart from their last results"
)
UNAUDITED_OPS = Text("the inside of {ops} in run {run}, which is unaudited")
AFTERWARDS = Text("what follows the last result, from {place} on, unless you watch it")
COPIES = Text("what {place} makes of the updated parameters, such as their average, unless you watch it")
PADDED_POSITIONS = "the padded positions of the model's outputs"
