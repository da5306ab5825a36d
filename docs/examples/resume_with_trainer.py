"""A small GPT-2 under the transformers `Trainer`, which saves a checkpoint at step 4, or resumes from it."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the checkpoints")
parser.add_argument("--resume", action="store_true")
parser.add_argument(
    "--model-only", action="store_true", help="save neither the optimizer nor the random state"
)
parser.add_argument("--first-batch", action="store_true", help="resume at the start of the data")
args = parser.parse_args()

set_seed(0)
sizes = {"vocab_size": 200, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (64, 16))]
settings = TrainingArguments(
    args.folder,
    num_train_epochs=1,
    save_steps=4,
    save_only_model=args.model_only,
    ignore_data_skip=args.first_batch,
    report_to="none",
    use_cpu=True,
    disable_tqdm=True,
)
checkpoint = str(args.folder / "checkpoint-4") if args.resume else None
Trainer(model, settings, train_dataset=dataset).train(resume_from_checkpoint=checkpoint)
