"""The training steps that the CUDA benchmark measures. They have random weights, so nothing is downloaded."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Training:
    model: nn.Module
    x: Tensor
    y: Tensor
    bf16: bool = False

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.bf16):
            loss = F.cross_entropy(self.model(self.x).flatten(0, -2), self.y.flatten())
        loss.backward()
        self.optimizer.step()

    def in_double(self) -> "Training":
        x = self.x.double() if self.x.is_floating_point() else self.x
        return Training(copy.deepcopy(self.model).double(), x, self.y)


class Attending(nn.Module):
    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.head, self.norm = head, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, self.head)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + super().forward(x))


def transformer(layers: int, width: int, words: int, shape: tuple[int, int], bf16: bool = False) -> Training:
    blocks = [Attending(width, min(64, width // 2)) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words))
    tokens = torch.randint(words, shape).cuda()
    return Training(model.cuda(), tokens, tokens, bf16)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


def gpt2(layers: int, words: int, shape: tuple[int, int]) -> Training:
    """Of `transformers`, which spells it in more ops than `transformer` does. Under bf16 autocast."""
    import transformers

    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), 0)
    config = transformers.GPT2Config(n_layer=layers, vocab_size=words, use_cache=False, **dropouts, **ends)
    tokens = torch.randint(words, shape).cuda()
    return Training(Logits(transformers.GPT2LMHeadModel(config)).cuda(), tokens, tokens, bf16=True)


def conv_net(widths: tuple[int, ...], images: int, size: int, bf16: bool = False) -> Training:
    def convolution(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)]

    layers: list[nn.Module] = []
    for before, width in zip((3, *widths), widths, strict=False):
        block = Residual(*convolution(width, width, 1), nn.ReLU(), *convolution(width, width, 1))
        layers += [*convolution(before, width, 2), nn.ReLU(), block]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 100))
    x, y = torch.randn(images, 3, size, size), torch.randint(100, (images,))
    return Training(model.cuda(), x.cuda(), y.cuda(), bf16)


COUNTED: dict[str, Callable[[], Training]] = {
    "transformer, 2 x 32, 8 x 12 tokens": lambda: transformer(2, 32, 50, (8, 12)),
    "conv net, 16 to 64 channels, 8 x 32 x 32": lambda: conv_net((16, 32, 64), 8, 32),
    "transformer, 2 x 512, 4 x 128 tokens": lambda: transformer(2, 512, 2048, (4, 128)),
    "the same, bf16 autocast": lambda: transformer(2, 512, 2048, (4, 128), bf16=True),
    "conv net, 64 to 128 channels, 16 x 64 x 64, bf16": lambda: conv_net((64, 128), 16, 64, True),
    "GPT-2, 3 layers, 1 x 1024 tokens, bf16": lambda: gpt2(3, 2048, (1, 1024)),
}
TIMED: dict[str, Callable[[], Training]] = {
    "transformer, 2 x 32, 8 x 12 tokens": lambda: transformer(2, 32, 50, (8, 12)),
    "conv net, 64 to 512 channels, 16 x 224 x 224, bf16": lambda: conv_net(
        (64, 128, 256, 512), 16, 224, True
    ),
    "transformer, 6 x 768, 4 x 512 tokens": lambda: transformer(6, 768, 32768, (4, 512)),
    "the same, bf16 autocast": lambda: transformer(6, 768, 32768, (4, 512), bf16=True),
}
