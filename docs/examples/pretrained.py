"""Audit one training step of two pretrained models, in fp32 and under bf16 autocast.

Needs `transformers`, and downloads the models on first use. `--only NAME` runs one of them.
"""

import argparse
import copy

import torch
import transformers

import precaudit

TEXT = (
    "Two runs of the same program gave different numbers, and nobody on the team could say whether the "
    "cause was rounding or a bug. They spent three days on it before they thought of running it in double."
)


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.train(), {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.randint(1000, (4,))}


def gpt2():
    name = "distilbert/distilgpt2"
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return model.train(), {"input_ids": ids, "labels": ids}


def audit(model, batch, bf16):
    with torch.no_grad():
        wide = {name: value.double() if value.is_floating_point() else value for name, value in batch.items()}
        true_logits = copy.deepcopy(model).double()(**wide).logits

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with precaudit.trace(model) as run:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = model(**batch)
        shadow = run.shadow(output.logits)
        output.loss.backward()
        optimizer.step()

    gap = ((shadow - true_logits).norm() / true_logits.norm()).item()
    print(f"Shadow of the logits against model.double(): {gap:.1e}")
    assert gap < 1e-10 and not run.unaudited


if __name__ == "__main__":
    models = {"resnet-50": resnet, "distilgpt2": gpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=models)
    only = parser.parse_args().only
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in [only] if only else models:
        for bf16 in (False, True):
            print(f"\n=== {name}, {'bf16 autocast' if bf16 else 'fp32'} ===")
            torch.manual_seed(0)
            audit(*models[name](), bf16)
