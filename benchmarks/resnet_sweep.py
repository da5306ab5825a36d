"""A sweep of the pretrained ResNet-50, forward and backward, checked against a plain fp64 copy of it.

python -m benchmarks.resnet_sweep
"""

import time

import torch
from transformers import ResNetForImageClassification

import precaudit


def loss_fn(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]).logits, batch[1])


def gradient(model, batch):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss_fn(model, batch), list(model.parameters()))]
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.manual_seed(0)
    images, labels = torch.randn(2, 3, 224, 224), torch.tensor([1, 2])
    start = time.process_time()
    result = precaudit.sweep(model, (images, labels), loss_fn)
    print(f"{result}\n\n{time.process_time() - start:.0f} s of CPU time")

    narrow = gradient(model, (images, labels))
    wide = gradient(model.double(), (images.double(), labels))
    logits = model(images.double()).logits
    print(f"reference against model.double(): {(result.reference - logits).norm() / logits.norm():.1e}")
    print(f"untraced fp32 gradients against model.double(): {(narrow - wide).norm() / wide.norm():.1e}")
