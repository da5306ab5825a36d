"""An ordinary training script, which knows nothing of precaudit. It also runs under torchrun."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--fast-gelu", action="store_true", help="approximate the GELU in the third block")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width, fast):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 128), nn.Linear(128, width)
        self.fast = fast

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)), approximate="tanh" if self.fast else "none")
        return x + self.down(hidden)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(20, 64)
        self.blocks = nn.Sequential(*(Block(64, args.fast_gelu and i == 2) for i in range(6)))
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


torch.manual_seed(args.seed)
features = torch.randn(256, 20)
dataset = TensorDataset(features, features[:, :5].argmax(1))
model = Classifier()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
loader = DataLoader(dataset, 64 // ranks, sampler=DistributedSampler(dataset, ranks, rank))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for epoch in range(3):
    for x, y in loader:
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch}: loss {loss.item():.6f}")
if ranks > 1:
    dist.destroy_process_group()
