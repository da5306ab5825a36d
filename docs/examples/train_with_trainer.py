"""A small GPT-2 under the transformers `Trainer`, which knows nothing of precaudit. It downloads nothing."""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in each batch of 8")
parser.add_argument("--activation", default="gelu_new")
args = parser.parse_args()

set_seed(args.seed)
sizes = {"vocab_size": 200, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
config = GPT2Config(
    activation_function=args.activation, bos_token_id=0, eos_token_id=0, **sizes, **no_dropout
)
model = GPT2LMHeadModel(config)
dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (64, 16))]

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=8 // args.accumulate,
        gradient_accumulation_steps=args.accumulate,
        num_train_epochs=1,
        logging_steps=1,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model, settings, train_dataset=dataset).train()
