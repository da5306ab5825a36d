"""A small Llama under the transformers Trainer, with its default settings."""

import argparse
import tempfile

import torch
import transformers as hf

parser = argparse.ArgumentParser()
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()

torch.manual_seed(0)
config = hf.LlamaConfig(
    vocab_size=1000, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 1000, (64, 128))]
arguments = hf.TrainingArguments(
    tempfile.mkdtemp(),
    per_device_train_batch_size=8 // options.accumulate,
    gradient_accumulation_steps=options.accumulate,
    bf16=options.bf16,
    max_steps=4,
    report_to=[],
    save_strategy="no",
)
hf.Trainer(hf.LlamaForCausalLM(config), arguments, train_dataset=rows).train()
