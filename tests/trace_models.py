"""Small models that each use one awkward feature of PyTorch."""

import torch
from common import net
from torch import nn
from torch.utils.checkpoint import checkpoint


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0].square()


class Lambda(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def tied():
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))
    model[2].weight = model[0].weight
    return model


def checkpointed(reentrant, dropout=0.0):
    def forward(self, x):
        return checkpoint(self.inner, self.first(x), use_reentrant=reentrant)

    return Lambda(forward, first=nn.Linear(24, 24), inner=net(dropout=dropout))


def convolutional():
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return Lambda(lambda self, x: self.body(x.view(-1, 2, 3, 4)).flatten(1), body=body)


def recurrent(kind, **options):
    return Lambda(
        lambda self, x: self.rnn(x.view(-1, 4, 6))[0][:, -1], rnn=kind(6, 8, 2, batch_first=True, **options)
    )


def in_place(self, x):
    y = self.up(x).clone()
    y[:, ::2].mul_(0.3).add_(1)
    y.T[3] = y[:, 5] * 2
    return y.sigmoid_()


def penalised(self, x):
    x = x.detach().requires_grad_()
    y = self.inner(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return Lambda(lambda self, x: self.layer(x.view(-1, 3, 8)).flatten(1), layer=layer)


MODELS = {
    "batch_norm": lambda: net(norm=True),
    "custom_function": lambda: net(act=Lambda(lambda _, x: Cube.apply(x))),
    "tied": tied,
    "checkpoint": lambda: checkpointed(False),
    "reentrant_checkpoint": lambda: checkpointed(True),
    "channels_last": convolutional,
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "lstm_without_bias": lambda: recurrent(nn.LSTM, bias=False),
    "gru": lambda: recurrent(nn.GRU),
    "in_place": lambda: Lambda(in_place, up=nn.Linear(24, 8)),
    "double_backward": lambda: Lambda(penalised, inner=net(norm=True)),
    "encoder": encoder,
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(24, 7)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(24, 7)),
}
