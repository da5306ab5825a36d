"""A training script whose loss turns into NaN after a while. It knows nothing of precaudit."""

import torch
from torch import nn


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16, padding_idx=0), nn.Linear(16, 2)

    def forward(self, tokens):
        mean = self.embed(tokens).sum(1) / (tokens != 0).sum(1, keepdim=True)
        return self.head(mean)


torch.manual_seed(0)
texts, labels = torch.randint(1, 100, (800, 12)), torch.randint(2, (800,))
texts[300] = 0  # an empty text
model = BagOfWords()
optimizer = torch.optim.AdamW(model.parameters())

for tokens, wanted in zip(texts.split(8), labels.split(8), strict=True):
    loss = nn.functional.cross_entropy(model(tokens), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item()}")
