"""Three faults of torch 2.13.0 on the CPU, each found by one trace. A later torch may have mended them."""

import torch
import torch.nn.functional as F

import precaudit


@torch.compile
def shift(rows):
    rows[1:] = rows[:-1].clone()  # Inductor drops the clone, so each row reads the one that was just written
    return rows


@torch.compile
def pool(x):
    return F.adaptive_max_pool3d(x, 3)  # for a channels-last input, the gradient goes to the wrong elements


torch.manual_seed(0)
volume = torch.randn(1, 4, 6, 6, 6).to(memory_format=torch.channels_last_3d).requires_grad_()
norm = torch.nn.LayerNorm(8, dtype=torch.bfloat16)  # it adds up its gradients in bf16, where 256 + 1 is 256
cases = {
    "shift": lambda: shift(torch.randn(4, 16) * 2),
    "pool": lambda: pool(volume).sum().backward(),
    "norm": lambda: norm(torch.randn(4096, 8, dtype=torch.bfloat16)).sum().backward(),
}
for name, case in cases.items():
    with precaudit.trace(quiet=True) as run:
        case()
    print(f"{name}: {run.findings[0] if run.findings else 'nothing found'}")
