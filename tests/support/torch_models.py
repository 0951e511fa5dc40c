"""Small models with each kind of layer, and their posteriors by brute force."""

from types import SimpleNamespace

import torch
from torch import nn


class Custom(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x).tanh()


def residual(m, x):
    h = m.first(x).relu_()
    h = h + m.drop(m.norm(m.inner(h)))
    return SimpleNamespace(logits=m.head(h.mean(1)))


def tied():
    model = Custom(
        lambda m, x: m.head(m.embed(x).tanh().mean(1)),
        embed=nn.Embedding(3, 4),
        head=nn.Linear(4, 3),
    )
    model.head.weight = model.embed.weight
    return model


def routed(m, x):
    h, chosen = torch.zeros_like(x), x[:, 0] > 0
    h[chosen] = m.expert(x[chosen])
    return m.head(h.tanh() + x)


def reordered(m, x):
    """Sorted rows stay in place, so the first three of a batch can look harmless."""
    order = (x[:, 0] < 0).int().argsort(stable=True) if len(x) > 3 else torch.arange(len(x))
    return m.a(x[order])[order.argsort()]


MODELS = {
    "reordered": (lambda: Custom(reordered, a=nn.Linear(4, 3)), (4,)),
    "mlp": (
        lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3, bias=False)),
        (4,),
    ),
    "residual sequence": (
        lambda: Custom(
            residual,
            head=nn.Linear(4, 3),
            first=nn.Linear(2, 4),
            inner=nn.Linear(4, 4),
            norm=nn.LayerNorm(4),
            drop=nn.Dropout(),
        ),
        (3, 2),
    ),
    "used twice": (lambda: Custom(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(3, 3)), (3,)),
    "conv2d": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2)),
            nn.BatchNorm2d(3),
            nn.ReLU(inplace=True),
            nn.Conv2d(3, 2, 2, padding="same"),
            nn.GroupNorm(1, 2),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(8, 3),
        ),
        (2, 5, 5),
    ),
    "conv1d": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular"),
            nn.PReLU(),
            nn.Conv1d(4, 2, 2, groups=2),
            nn.RMSNorm(3),
            nn.Conv1d(2, 3, 3),
            nn.Flatten(),
        ),
        (2, 4),
    ),
    "time first": (
        lambda: Custom(
            lambda m, x: m.head(m.a(x.transpose(0, 1)).tanh().sum(0)),
            a=nn.Linear(2, 4),
            head=nn.Linear(4, 3),
        ),
        (3, 2),
    ),
    "shared by all rows": (
        lambda: Custom(lambda m, x: (x * m.a(torch.eye(3).to(x))).sum(1), a=nn.Linear(3, 3)),
        (3, 3),
    ),
    "attention": (
        lambda: Custom(
            lambda m, x: m.head(m.block(x)[:, 0]),
            block=nn.TransformerEncoderLayer(4, 2, 5, batch_first=True),
            head=nn.Linear(4, 3),
        ),
        (3, 4),
    ),
    "recurrent": (
        lambda: Custom(
            lambda m, x: m.head(m.gru(x)[0][:, -1]),
            gru=nn.GRU(2, 3, batch_first=True),
            head=nn.Linear(3, 3),
        ),
        (3, 2),
    ),
    "tied": (tied, None),
    "used outside": (
        lambda: Custom(lambda m, x: m.a(x).tanh() @ m.a.weight, a=nn.Linear(3, 3)),
        (3,),
    ),
    "temperature": (
        lambda: Custom(
            lambda m, x: m.a(x).div_(m.t.exp()), a=nn.Linear(4, 3), t=nn.Parameter(torch.ones(()))
        ),
        (4,),
    ),
    "subclass and unused": (
        lambda: Custom(lambda m, x: m.a(x), a=Doubled(4, 3), spare=nn.Linear(2, 2)),
        (4,),
    ),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))),
        (4,),
    ),
    "routed": (lambda: Custom(routed, expert=nn.Linear(3, 3), head=nn.Linear(3, 3)), (3,)),
    "sequence out": (lambda: nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)), (2, 2)),
}


def make(name, rows=7):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model = build().double()
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 1.5)
    return model, torch.randint(3, (rows, 5)) if shape is None else torch.randn(
        rows, *shape
    ).double()


def brute_force(model, x, names):
    """The outputs, and their Jacobian ``(*outputs.shape, d)`` by one backward pass an output."""
    training = model.training
    result = model.eval()(x)
    model.train(training)
    outputs, parameters = (
        getattr(result, "logits", result),
        [model.get_parameter(name) for name in names],
    )
    rows = [
        torch.cat(
            [
                g.to_dense().flatten()
                for g in torch.autograd.grad(
                    one, parameters, retain_graph=True, materialize_grads=True
                )
            ]
        )
        for one in outputs.flatten()
    ]
    return outputs.detach(), torch.stack(rows).reshape(*outputs.shape, -1)


def targets_for(likelihood, outputs):
    if likelihood == "classification":
        return torch.randint(outputs.shape[-1], outputs.shape[:-1])
    return (
        torch.randn_like(outputs) if likelihood == "regression" else torch.randn_like(outputs) > 0
    )


def gauss_newton(likelihood, outputs, jacobian, targets):
    def loss(f):
        if likelihood == "classification":
            return nn.functional.cross_entropy(f.flatten(0, -2), targets.flatten(), reduction="sum")
        if likelihood == "binary":
            return nn.functional.binary_cross_entropy_with_logits(f, targets.to(f), reduction="sum")
        return (f - targets).square().sum() / 2

    hessian = torch.autograd.functional.hessian(loss, outputs).reshape(outputs.numel(), -1)
    flat = jacobian.flatten(0, -2)
    return flat.T @ hessian @ flat


def batches(size, *columns):
    return list(zip(*(column.split(size) for column in columns), strict=True))


def backward_passes(monkeypatch):
    """A list that gets an entry for each backward pass from now on."""
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(1) or grad(*a, **k))
    return calls
