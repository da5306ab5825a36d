"""Small versions of well-known architectures, each with a batch and a loss."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import precaudit

_TRANSFORMER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
_VOCABULARY = 300


def _text():
    ids = torch.randint(_VOCABULARY, (4, 24))
    mask = torch.ones_like(ids)
    mask[0, 17:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images():
    return {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(10, (8,))}


class _Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(_VOCABULARY, 32), nn.Linear(48, _VOCABULARY)
        self.lstm = nn.LSTM(32, 48, num_layers=2, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.lstm(self.embed(input_ids))[0])
        return {"loss": F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], num_labels=10)
    return hf.ResNetForImageClassification(config), _images()


def gpt2():
    config = hf.GPT2Config(
        n_embd=64, n_layer=2, n_head=4, vocab_size=_VOCABULARY, attn_implementation="eager"
    )
    return hf.GPT2LMHeadModel(config), _text()


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=_VOCABULARY, **_TRANSFORMER)), _text()


def vit():
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **_TRANSFORMER)
    return hf.ViTForImageClassification(config), _images()


def llama():
    config = hf.LlamaConfig(vocab_size=_VOCABULARY, num_key_value_heads=2, **_TRANSFORMER)
    return hf.LlamaForCausalLM(config), _text()


def lstm():
    return _Lstm(), _text()


MODELS = {make.__name__: make for make in (resnet, gpt2, bert, vit, llama, lstm)}


def train(model, batch, dtype, optimizer, steps=2):
    """Trace a customary training loop: clipping, and a GradScaler under fp16."""
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    with precaudit.trace(model.train(), quiet=True) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = model(**batch)["loss"]
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return run
