"""Rows that hold several documents, against the same documents padded or alone."""

import pytest
import torch
import torch.nn.functional as F
from compare_kit import ROUNDING
from torch import nn

import precaudit
from precaudit import compare

EQUIVALENT = ("identical", *ROUNDING)
VOCABULARY, WIDTH, IGNORED = 48, 16, -100


def documents(seed=0, lengths=(7, 4, 5, 8)):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.leaks = False

    def forward(self, x, positions):
        document = (positions == 0).cumsum(1)
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if not self.leaks:
            allowed = allowed & (document[:, :, None] == document[:, None])
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), attn_mask=allowed))


class Model(nn.Module):
    def __init__(self, leak=None):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.layers, self.head = nn.ModuleList(Attention() for _ in range(2)), nn.Linear(WIDTH, VOCABULARY)
        if leak is not None:
            self.layers[leak].leaks = True

    def forward(self, input_ids, position_ids=None, attention_mask=None):
        """Padding is at the end, where causal attention needs no mask for it."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        x = self.tokens(input_ids) + self.places(position_ids)
        for layer in self.layers:
            x = x + layer(x, position_ids)
        return self.head(x)


def alone(docs):
    return [({"input_ids": doc[None]}, doc[None].clone()) for doc in docs]


def padded(docs):
    ids = nn.utils.rnn.pad_sequence(docs, batch_first=True)
    return [({"input_ids": ids, "attention_mask": (ids > 0).long()}, ids.masked_fill(ids == 0, IGNORED))]


def packed(docs, rows=1):
    ids = torch.cat(docs).view(rows, -1)
    positions = torch.cat([torch.arange(len(doc)) for doc in docs]).view(rows, -1)
    return [({"input_ids": ids, "position_ids": positions}, ids.masked_fill(positions == 0, IGNORED))]


def packed_otherwise(docs):
    return packed([docs[0], docs[2], docs[3], docs[1]], rows=2)


def traced(model, *steps, train):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with precaudit.trace(model, quiet=True) as run:
        for calls in steps:
            optimizer.zero_grad()
            for arguments, labels in calls:
                logits = model(**arguments)[:, :-1].flatten(0, 1)
                if train:
                    F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum").backward()
            if train:
                optimizer.step()
    return run


def both_ways(a, b):
    return compare(a, b), compare(b, a)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("other", [alone, padded, packed_otherwise])
def test_documents_that_stay_apart_are_rounding(other, train):
    runs = (traced(Model(), layout(documents()), train=train) for layout in (other, packed))
    for diff in both_ways(*runs):
        assert diff.verdict in EQUIVALENT and not diff.skipped, diff
        assert any(value.kind == "output" for value in diff.values)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("other", [alone, padded])
def test_attention_across_documents_is_a_bug_at_its_layer(other, layer, train):
    runs = (traced(Model(layer), layout(documents()), train=train) for layout in (other, packed))
    for diff in both_ways(*runs):
        assert (diff.verdict, diff.cause) == ("different_math", "documents_not_separated"), diff
        assert diff.origin.module == f"layers.{layer}"


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("other", [alone, padded])
def test_a_bug_in_every_document_is_not_blamed_on_packing(other, train):
    wrong = Model()
    wrong.layers[1].out.register_forward_hook(lambda module, given, out: out * 1.01)
    runs = traced(Model(), other(documents()), train=train), traced(wrong, packed(documents()), train=train)
    for diff in both_ways(*runs):
        assert (diff.verdict, diff.cause) == ("different_math", None), diff
        assert (diff.origin.op, diff.origin.module) == ("aten.mul", "layers.1")


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("other", [alone, padded, packed])
@pytest.mark.parametrize("change", ["token", "boundary"])
def test_other_documents_are_no_bug_and_no_rounding(other, change, train):
    changed = documents()
    if change == "token":
        changed[2][1] += 1
    else:
        changed = list(torch.cat(changed).split((6, 5, 5, 8)))
    runs = traced(Model(), other(documents()), train=train), traced(Model(), packed(changed), train=train)
    for diff in both_ways(*runs):
        assert diff.verdict in ("different_inputs", "undetermined"), diff


@pytest.mark.parametrize("other", [alone, padded])
def test_the_labels_of_a_packed_row_do_not_take_the_blame_for_a_wrong_gradient(other):
    wrong = Model()
    wrong.head.weight.register_hook(lambda gradient: gradient * 2)
    runs = traced(Model(), other(documents()), train=True), traced(wrong, packed(documents()), train=True)
    for diff in both_ways(*runs):
        assert diff.verdict in ("different_math", "undetermined"), diff


def test_later_steps_line_up_too():
    runs = (traced(Model(), *(how(documents(i)) for i in (0, 1)), train=True) for how in (padded, packed))
    diff = compare(*runs)
    assert diff.verdict in EQUIVALENT
    assert {value.step for value in diff.values if value.kind == "output"} == {0, 1}


def test_a_training_trace_has_one_digest_for_each_document():
    run = traced(Model(), packed(documents()), train=True)
    (ids,) = (seen for seen in run.record.observations if seen.name == "input_ids")
    assert len(set(ids.value.positions.ravel())) == len(documents())


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("leaks", [False, True])
def test_a_llama_that_is_given_a_mask_of_ones_ignores_the_documents(leaks, train):
    pytest.importorskip("transformers")
    from benchmarks.verdicts.ports import llama

    def run(arguments, labels):
        model = llama()
        with precaudit.trace(model, quiet=True) as found:
            loss = model(**arguments, labels=labels if train else None, use_cache=False).loss
            if train:
                loss.backward()
        return found

    ((arguments, labels),) = packed(documents())
    if leaks:
        arguments["attention_mask"] = torch.ones_like(labels)
    for diff in both_ways(run(*padded(documents())[0]), run(arguments, labels)):
        if leaks:
            assert (diff.cause, diff.origin.module) == ("documents_not_separated", "model.layers.0.self_attn")
        else:
            assert diff.verdict in EQUIVALENT, diff
