"""Decoding with a cache against decoding without one, and calls with padding."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compare_kit import ROUNDING
from torch import nn

import precaudit
from precaudit import compare

transformers = pytest.importorskip("transformers")

from benchmarks.verdicts.llama_port import Port, Style  # noqa: E402
from benchmarks.verdicts.ports import llama  # noqa: E402

EQUIVALENT = ("identical", *ROUNDING)
IDS = torch.randint(3, 48, (2, 12), generator=torch.Generator().manual_seed(0))
PROMPT = IDS[:, :5]
LEFT_PADDED = (torch.arange(5) >= torch.tensor([[0], [2]])).long()


class FaultyCache(transformers.DynamicCache):
    """From one length on, the second layer gets its values back in the wrong order."""

    def __init__(self, length=8):
        super().__init__()
        self.faulty_from = length

    def update(self, keys, values, layer, *args, **kwargs):
        keys, values = super().update(keys, values, layer, *args, **kwargs)
        return keys, values.roll(1, 2) if layer == 1 and values.shape[2] >= self.faulty_from else values


def traced(model, work):
    with precaudit.trace(model, quiet=True) as run, torch.no_grad():
        work(model)
    return run


def generated(seed=0, watch=False, mask=None, new=6, **options):
    def work(model):
        torch.manual_seed(seed)
        mask_ = torch.ones_like(PROMPT) if mask is None else mask
        lengths = {"max_new_tokens": new, "min_new_tokens": new}
        tokens = model.generate(PROMPT * mask_, attention_mask=mask_, pad_token_id=0, **lengths, **options)
        if watch:
            precaudit.watch("tokens", tokens)

    return traced(llama().eval(), work)


WAYS = [{}, {"do_sample": True}, {"mask": LEFT_PADDED}, {"watch": True}, {"do_sample": True, "watch": True}]


@pytest.mark.parametrize("way", WAYS)
def test_generate_with_a_cache_is_rounding(way):
    diff = compare(generated(use_cache=False, **way), generated(use_cache=True, **way))
    assert diff.verdict in EQUIVALENT and not diff.warnings
    assert sum(value.kind == "output" for value in diff.values) == 6


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_faulty_cache_is_found_at_its_step(way, cached):
    sound = generated(use_cache=cached, **way)
    faulty = generated(use_cache=True, past_key_values=FaultyCache(), **way)
    diff = compare(sound, faulty)
    assert (diff.verdict, diff.cause) == ("different_math", "faulty_cache")
    assert (diff.origin.module, diff.origin_run) == ("model.layers.1.self_attn", "b")
    assert "position 7" in diff.summary and "call 3" in diff.difference


def test_a_fault_late_in_a_long_generation_in_run_a(tmp_path):
    generated(new=20, use_cache=True, past_key_values=FaultyCache(23)).save(tmp_path / "a.precaudit")
    generated(new=20, use_cache=False).save(tmp_path / "b.precaudit")
    diff = compare(*(precaudit.load(tmp_path / f"{name}.precaudit") for name in "ab"))
    assert (diff.cause, diff.origin_run, diff.origin.module) == (
        "faulty_cache",
        "a",
        "model.layers.1.self_attn",
    )
    assert "position 22" in diff.summary


def test_another_seed_draws_other_tokens_from_equal_logits():
    diff = compare(generated(use_cache=False, do_sample=True), generated(1, use_cache=True, do_sample=True))
    assert (diff.verdict, diff.origin.op) == ("different_randomness", "aten.multinomial")


def test_other_tokens_from_equal_logits_are_not_identical():
    other = {"repetition_penalty": 50.0, "seed": 1, "do_sample": True}
    diff = compare(generated(use_cache=False, do_sample=True), generated(use_cache=True, **other))
    assert diff.verdict == "undetermined" and "other inputs" in diff.summary


def test_the_same_tokens_under_another_mask_are_other_inputs():
    masks = torch.ones_like(PROMPT), LEFT_PADDED
    runs = [traced(llama().eval(), partial(called_with, attention_mask=mask)) for mask in masks]
    diff = compare(*runs)
    assert diff.verdict == "different_inputs" and "attention_mask" in diff.difference


def called_with(model, **arguments):
    model(PROMPT, **arguments)


def sampled_and_scored(temperature=0.7, shift=0, last_token=None, backward=False, trains=False, cache=None):
    model = llama().eval()
    options = {"use_cache": True, "return_dict_in_generate": True, "output_scores": True}
    options |= {"past_key_values": cache()} if cache else {}
    with precaudit.trace(model, quiet=True) as sampler:
        torch.manual_seed(0)
        out = model.generate(PROMPT, do_sample=True, temperature=0.7, top_k=0, max_new_tokens=4, **options)
        scores = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
        precaudit.watch("log-probs", scores)
        if backward:
            model(out.sequences).logits.sum().backward()
    ids = out.sequences.clone()
    if last_token is not None:
        ids[:, -1] = last_token
    with precaudit.trace(model, quiet=True) as trainer:
        logits = model(ids, use_cache=False).logits[:, 4 + shift : 8 + shift] / temperature
        scores = logits.log_softmax(-1).gather(-1, ids[:, 5:, None])[..., 0]
        precaudit.watch("log-probs", scores)
        if trains:
            scores.sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    return sampler, trainer


@pytest.mark.parametrize(
    ("trainer", "verdicts"),
    [
        ({}, EQUIVALENT),
        ({"temperature": 1.0}, {"different_math"}),
        ({"shift": 1}, {"different_math"}),
        ({"last_token": 2}, {"undetermined", "different_inputs"}),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_trainer_scores_the_sequences_that_a_sampler_drew(trainer, verdicts, trains):
    runs = sampled_and_scored(**trainer, trains=trains)
    assert compare(*runs).verdict in verdicts and compare(*runs[::-1]).verdict in verdicts


def test_a_trainer_with_a_backward_pass_finds_its_sampler_s_faulty_cache():
    diff = compare(*sampled_and_scored(trains=True, cache=partial(FaultyCache, 7)))
    assert (diff.cause, diff.origin_run, diff.origin.module) == (
        "faulty_cache",
        "a",
        "model.layers.1.self_attn",
    )
    assert "position 6" in diff.summary


@pytest.mark.parametrize("drawn", [0, 1])
@pytest.mark.parametrize("end", [None, -1])
def test_a_trainer_takes_one_of_two_samples_of_a_padded_prompt(drawn, end):
    model, samples = llama().eval(), []
    options = {"attention_mask": LEFT_PADDED, "pad_token_id": 0, "max_new_tokens": 4, "min_new_tokens": 4}
    with precaudit.trace(model, quiet=True) as sampler:
        for _ in range(2):
            samples.append(model.generate(PROMPT * LEFT_PADDED, do_sample=True, use_cache=True, **options))
    ids = samples[drawn][:, :end]
    mask = F.pad(LEFT_PADDED, (0, ids.shape[1] - 5), value=1)
    with precaudit.trace(model, quiet=True) as trainer:
        model(ids, attention_mask=mask, use_cache=False).logits[:, 4:].sum().backward()
    diff = compare(sampler, trainer)
    outputs = [value for value in diff.values if value.kind == "output"]
    assert len(outputs) >= 4 and all(value.agrees for value in outputs)
    # With the last token, each run has outputs that the other lacks: the other sample's, and that token's.
    assert diff.verdict in (EQUIVALENT if end else ("undetermined",)), diff


@pytest.mark.parametrize("backward", [False, True])
def test_only_inference_keeps_digests_of_a_growing_sequence(backward):
    nodes = sampled_and_scored(backward=backward)[0].record.nodes.values()
    assert any(node.digest for node in nodes if node.site.op == "aten.cat") != backward


def test_beam_search_reorders_its_cache_and_cannot_be_followed():
    diff = compare(*(generated(use_cache=cached, num_beams=3) for cached in (False, True)))
    assert diff.verdict == "undetermined"


def port(bug=None):
    model = Port(llama(), Style(fused_attention=True))
    model.blocks[1].attn.bug = bug
    return model


def in_pieces(model, cache=dict):
    kept = cache()
    for piece in IDS.split([5, 1, 1, 1, 3, 1], 1):
        model(piece, kept)


def greedily(model, cache):
    tokens = PROMPT[0].tolist()
    for step in range(5):
        fed = tokens[-1:] if step and cache is not None else tokens
        tokens.append(model(torch.tensor([fed]), cache)[0, -1].argmax().item())


@pytest.mark.parametrize(
    ("bug", "position"),
    [
        (None, None),
        ("positions restart", 5),
        ("values cached in front", 5),
        ("cache drops its oldest entry", 8),
    ],
)
@pytest.mark.parametrize(
    "works", [(lambda m: m(IDS), in_pieces), (lambda m: greedily(m, None), lambda m: greedily(m, {}))]
)
def test_a_cache_written_by_hand(works, bug, position):
    diff = compare(traced(port(), works[0]), traced(port(bug), works[1]))
    if bug is None:
        assert diff.verdict in EQUIVALENT and len(diff.values) >= 5
    else:
        assert (diff.cause, diff.origin.module) == ("faulty_cache", "blocks.1.attn")
        assert f"position {position}" in diff.summary


def test_a_cached_port_against_the_full_pass_of_its_original():
    whole = traced(llama(), lambda m: m(IDS))
    assert compare(whole, traced(port(), in_pieces)).verdict in ROUNDING
    diff = compare(whole, traced(port("positions restart"), in_pieces))
    assert (diff.cause, diff.origin.module) == ("faulty_cache", "blocks.1.attn")


def test_a_cache_that_keeps_nothing():
    diff = compare(traced(port(), lambda m: m(IDS)), traced(port(), lambda m: in_pieces(m, lambda: None)))
    assert diff.cause == "faulty_cache" and "reads nothing" in diff.difference


def test_a_model_that_looks_ahead_is_not_blamed_for_a_longer_input():
    runs = [traced(port("no causal mask"), lambda m, n=n: m(IDS[:, :n])) for n in (8, 12)]
    assert compare(*runs).verdict == "undetermined"


def test_calls_that_cannot_be_lined_up_rule_out_identical():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(3, 2, 4)
    diff = compare(*(traced(model, lambda m, i=i: (m(x[0]), m(x[i]))) for i in (1, 2)))
    assert diff.verdict == "undetermined" and "call 1" in diff.summary


def padded(attention, keep, bug=False):
    model, mask = llama(), (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    model.set_attn_implementation(attention)
    if bug:
        model.model.layers[1].mlp.act_fn = nn.GELU()
    with precaudit.trace(model, quiet=True) as run:
        keep(model(IDS, attention_mask=mask).logits)
    return run


def loss_at_tokens(logits):
    F.cross_entropy(logits[:, 3:].flatten(0, 1), IDS[:, 3:].flatten()).backward()


@pytest.mark.parametrize(
    "keep", [loss_at_tokens, lambda y: precaudit.watch("last", y[:, -1]), lambda y: None]
)
def test_kernels_that_differ_only_at_padded_positions(keep):
    diff = compare(padded("eager", keep), padded("sdpa", keep))
    assert diff.verdict == "reduction_order" and "only at padded positions" in diff.summary
    assert diff.origin.module == "model.layers.0.self_attn" and not diff.warnings


@pytest.mark.parametrize(
    "keep", [lambda y: y.square().mean().backward(), lambda y: precaudit.watch("all", y)]
)
def test_padded_positions_that_reach_a_result(keep):
    diff = compare(padded("eager", keep), padded("sdpa", keep))
    assert (diff.verdict, diff.origin.module) == ("different_math", "model.layers.0.self_attn")
    assert "only at padded positions" in " ".join(diff.evidence)


def test_padded_positions_do_not_take_the_blame_for_a_bug():
    diff = compare(padded("eager", loss_at_tokens), padded("sdpa", loss_at_tokens, bug=True))
    assert (diff.verdict, diff.origin.module) == ("different_math", "model.layers.1.mlp.act_fn")


@pytest.mark.parametrize(("name", "at_tokens"), [("mask", True), ("mask", False), ("loss_mask", False)])
@pytest.mark.parametrize("attends", [False, True])
def test_only_what_a_padding_mask_hides_is_excused(name, at_tokens, attends):
    class Scaled(nn.Linear):
        def forward(self, x, **masks):
            (mask,) = masks.values()
            if attends:
                x = (x @ x.mT).masked_fill(~mask[:, None], -1e9).softmax(-1) @ x
            return super().forward(x) * (1 + self.extra * (mask == at_tokens)[..., None])

    def run(extra):
        torch.manual_seed(0)
        model = Scaled(4, 4)
        model.extra = extra
        return traced(model, lambda m: m(torch.randn(2, 5, 4), **{name: LEFT_PADDED.bool()}))

    excused = name == "mask" and not at_tokens and attends
    assert compare(run(0.0), run(0.5)).verdict == ("reduction_order" if excused else "different_math")


@pytest.mark.parametrize("rows", [(slice(0, 4), slice(2, 6)), (slice(0, 4), slice(0, 6))])
def test_batches_that_share_some_rows_are_other_data(rows):
    def run(chosen):
        model = port()
        with precaudit.trace(model, quiet=True) as found:
            model(IDS.view(6, 4)[chosen]).square().mean().backward()
        return found

    assert compare(*map(run, rows)).verdict == "different_inputs"


def test_a_loss_over_more_tokens_than_were_decoded_is_no_bug():
    def decoded(model):
        cache = {}
        precaudit.watch("loss", torch.cat([model(t, cache) for t in IDS[:, :7].split([6, 1], 1)], 1).mean())

    whole = traced(port(), lambda m: precaudit.watch("loss", m(IDS).mean()))
    assert compare(whole, traced(port(), decoded)).verdict == "undetermined"


@pytest.mark.parametrize("masked", [True, False])
def test_one_vector_for_each_row_under_other_padding(masked):
    class Pooled(nn.Embedding):
        def forward(self, ids, attention_mask):
            weights = attention_mask if masked else torch.ones_like(ids)
            return (super().forward(ids) * weights[..., None]).sum(1)

    model, ones = Pooled(48, 8), torch.ones_like(IDS)
    diff = compare(
        *(traced(model, lambda m, n=n: m(F.pad(IDS, (0, n)), F.pad(ones, (0, n)))) for n in (0, 3))
    )
    assert diff.verdict in (EQUIVALENT if masked else ("different_math",))


def test_another_last_token_is_not_identical():
    model = llama()
    runs = [
        traced(model, lambda m, o=options: m.generate(PROMPT, max_new_tokens=2, pad_token_id=0, **o))
        for options in ({}, {"forced_eos_token_id": 7})
    ]
    diff = compare(*runs)
    assert diff.verdict == "undetermined" and "watch" in diff.remedy
