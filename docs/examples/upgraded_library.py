"""I upgraded transformers, and my Gemma gives other numbers. Is that rounding?

Put the old release in a folder, and run this one script under both. It downloads no model:

    pip install --target old transformers==4.38.0
    precaudit diff "PYTHONPATH=old upgraded_library.py" upgraded_library.py

The report names the GELU of the first layer: exact in the old release, and the tanh approximation in the new.
To confirm that this is all, give the old side `--activation gelu_pytorch_tanh`, and the bits agree.

With two environments it is "old/bin/python upgraded_library.py" "new/bin/python upgraded_library.py".
"""

import argparse

import torch
from transformers import GemmaConfig, GemmaForCausalLM

parser = argparse.ArgumentParser(description="One forward pass of a small Gemma.")
parser.add_argument("--activation", help="in place of the release's default, such as gelu_pytorch_tanh")
args = parser.parse_args()

sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
activation = {"hidden_act": args.activation} if args.activation else {}
model = GemmaForCausalLM(GemmaConfig(**sizes, **heads, **activation)).eval()

# These stand for a checkpoint. One seed is not enough: releases initialise a model in different ways.
generator = torch.Generator().manual_seed(0)
with torch.no_grad():
    for _, weight in sorted(model.named_parameters()):
        weight.normal_(0, 0.1, generator=generator)
    logits = model(torch.randint(3, 200, (2, 12), generator=generator), use_cache=False).logits
print(f"first logit: {logits[0, 0, 0].item():.7f}")
