"""The training steps that the speed and memory figures are measured on."""

import copy
from dataclasses import dataclass, replace

import torch
import transformers

import precaudit


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    batch: dict
    optimizer: torch.optim.Optimizer | None = None
    bf16: bool = False

    def step(self):
        self.model.zero_grad()
        device = next(self.model.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            loss = self.model(**self.batch).loss
        loss.backward()
        if self.optimizer:
            self.optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def traced(self, **options):
        """One step in a trace of its own, with the report."""
        with precaudit.trace(self.model, quiet=True, **options) as run:
            self.step()
        str(run)
        return run

    def with_adamw(self):
        return replace(self, optimizer=torch.optim.AdamW(self.model.parameters(), 1e-6))

    def in_double(self):
        batch = {name: t.double() if t.is_floating_point() else t for name, t in self.batch.items()}
        wide = Workload(copy.deepcopy(self.model).double(), batch)
        return wide.with_adamw() if self.optimizer else wide


def language(name="distilbert/distilgpt2", shape=(2, 128), device="cpu", **config):
    ids = torch.randint(50257, shape, device=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **config)
    return Workload(model.to(device).train(), {"input_ids": ids, "labels": ids})


def vision(images=4, device="cpu"):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batch = {"pixel_values": torch.randn(images, 3, 224, 224), "labels": torch.randint(1000, (images,))}
    return Workload(model.to(device).train(), {name: t.to(device) for name, t in batch.items()})


WORKLOADS = {
    "distilgpt2": language,
    "distilgpt2, AdamW": lambda: language().with_adamw(),
    "resnet-50": vision,
    "resnet-50, AdamW": lambda: vision().with_adamw(),
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
