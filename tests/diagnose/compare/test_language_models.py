"""Comparisons of a tiny model from transformers."""

import pytest
import torch
from common import traced_call
from compare_kit import BF16, by_bits

import precaudit
from precaudit import compare

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(3, 64, (4, 10), generator=torch.Generator().manual_seed(0))


def llama(attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def trained(model):
    with precaudit.trace(model, quiet=True) as run:
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return run


def test_a_cast_model_adds_up_its_gradients_in_another_order():
    diff = compare(trained(llama()), trained(llama().to(BF16)))
    assert (diff.verdict, diff.basis) == ("reduced_precision", "structure")


def test_fp16_masks_a_query_of_fused_attention_otherwise():
    q, k, v = torch.randn(3, 1, 2, 8, 16).half()
    hidden = torch.ones(8, 8, dtype=torch.bool).triu()

    def run(dtype):
        def attend():
            mask = torch.zeros(8, 8, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
            return torch.nn.functional.scaled_dot_product_attention(*(t.to(dtype) for t in (q, k, v)), mask)

        return traced_call(attend)

    assert "all masked" in compare(run(torch.float32), run(torch.float16)).summary
    assert compare(run(torch.float32), run(BF16)).verdict == "reduced_precision"

    mask = torch.zeros(8, 8).masked_fill(hidden, torch.finfo(torch.float32).min)
    written_out = traced_call(lambda: (q.float() @ k.float().mT / 4 + mask).softmax(-1) @ v.float())
    assert "all masked" in compare(written_out, run(torch.float16)).summary


@torch.no_grad()
def test_a_bug_in_cached_decoding_is_found_at_its_module():
    def decoded(model):
        cache = transformers.DynamicCache()
        pieces = TOKENS.split([7, 1, 1, 1], 1)
        return traced_call(
            lambda: torch.cat([model(t, past_key_values=cache).logits for t in pieces], 1), model
        )

    model, wrong = llama(), llama()
    wrong.model.layers[1].mlp.act_fn = torch.nn.GELU()
    once = traced_call(lambda: model(TOKENS).logits, model)
    diff = compare(once, decoded(model))
    assert diff.verdict == by_bits(diff)
    diff = compare(once, decoded(wrong))
    assert (diff.verdict, diff.origin.module) == ("different_math", "model.layers.1.mlp.act_fn")


@torch.no_grad()
def test_outputs_that_differ_only_at_padded_positions():
    mask = (torch.arange(10) >= 3).long().expand(4, 10)
    runs = [
        traced_call(lambda m=m: m(TOKENS, attention_mask=mask, use_cache=False).logits[:, 3:], m)
        for m in (llama("eager"), llama())
    ]
    diff = compare(*runs)
    assert diff.verdict == "reduction_order" and "only at padded positions" in diff.summary


@pytest.mark.parametrize(("ignored", "verdict"), [(3, "undetermined"), (4, "reduced_precision")])
def test_fp16_masks_a_padded_query_otherwise(ignored, verdict):
    """After left padding, the last pad predicts the first token, and all its keys are masked."""
    original, mask, labels = llama("eager"), torch.ones_like(TOKENS), TOKENS.clone()
    mask[0, :3], labels[0, :ignored] = 0, -100

    def run(model):
        with precaudit.trace(model, reference=original, quiet=True) as traced:
            model(TOKENS, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        return traced

    diff = compare(run(llama("eager")), run(llama("eager").half()))
    assert diff.verdict == verdict and ("all masked" in diff.summary) == (ignored == 3)
