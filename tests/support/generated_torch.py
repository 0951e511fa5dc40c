"""A seeded generator of small torch models that use their weights and rows in awkward ways.

Every block maps ``(rows, TIME, WIDTH)`` to the same shape, and treats each row for itself.
"""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

TIME, WIDTH = 4, 3


def time_first(f, h):
    return f(h.transpose(0, 1)).transpose(0, 1)


def folded(f, h):
    return f(h.reshape(-1, 2, WIDTH)).reshape(h.shape)


def halves_stacked(f, h):
    return torch.cat(f(torch.cat(h.split(2, 1))).split(len(h)), 1)


def chunked(f, h):
    return torch.cat([f(some) for some in h.split(4)])


def chunked_in_two(f, h):
    return torch.cat([f(some) for some in h.chunk(2)])


def by_step(f, h):
    return torch.stack([f(step[:, None])[:, 0] for step in h.unbind(1)], 1)


def flipped(f, h):
    return f(h.flip(0)).flip(0)


def rolled_when_large(f, h):
    return f(h.roll(1, 0)).roll(-1, 0) if len(h) > 4 else f(h)


def ordered(f, h):
    order = h[:, 0, 0].argsort()
    return f(h[order])[order.argsort()]


def ordered_in_python(f, h):
    order = h[:, 0, 0].argsort().tolist()
    rows = f(torch.stack([h[row] for row in order])).unbind()
    return torch.stack([rows[order.index(row)] for row in range(len(h))])


def ordered_by_matrix(f, h):
    rank = (h[:, :1, 0] > h[:, 0, 0]).sum(1)
    matrix = torch.eye(len(h), dtype=h.dtype)[rank]
    if len(rank.unique()) < len(h):
        return f(h)
    return torch.einsum("ij,jtw->itw", matrix, f(torch.einsum("ij,itw->jtw", matrix, h)))


def routed(f, h):
    chosen = h[:, 0, 0] > 0
    return h.index_put((chosen,), f(h[chosen])) if chosen.any() else h


def masked_positions(f, h):
    chosen = h[..., 0] > 0
    return h.index_put((chosen,), f(h[chosen][:, None])[:, 0]) if chosen.any() else h


def gated(f, h):
    return h + (h[:, :1, :1] - 0.3).relu() * f(h)


def packed(f, h):
    lengths = 1 + (h[:, 1:, 0] > 0).sum(1)
    sequence = rnn.pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
    sequence = sequence._replace(data=f(sequence.data[:, None])[:, 0])
    return rnn.pad_packed_sequence(sequence, batch_first=True, total_length=TIME)[0]


def shared_by_rows(f, h):
    return h * f(torch.linspace(-1, 1, WIDTH, dtype=h.dtype)[None, None])


def checkpointed(f, h):
    return checkpoint(f, h, use_reentrant=False)


def differentiated(f, h):
    h = h if h.requires_grad else h.clone().requires_grad_()
    return torch.autograd.grad(f(h).sin().sum(), h, create_graph=True)[0]


def differentiated_for_some(f, h):
    chosen = h[:, :1, :1] > 0.5
    return torch.where(chosen, differentiated(f, h), f(h)) if chosen.any() else f(h)


def twice(f, h):
    return f(f(h).tanh())


def in_place(f, h):
    return f(h).clone().mul_(1.5).add_(h)


ARRANGEMENTS = [
    *[lambda f, h: f(h)] * 4,
    time_first,
    folded,
    halves_stacked,
    chunked,
    chunked_in_two,
    by_step,
    flipped,
    rolled_when_large,
    ordered,
    ordered_in_python,
    ordered_by_matrix,
    routed,
    masked_positions,
    gated,
    packed,
    shared_by_rows,
    checkpointed,
    differentiated,
    differentiated_for_some,
    twice,
    in_place,
]

# Each is a maker of a layer, and a way to apply it to the last axis of three.
LAYERS = [
    *[(lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: m(h))] * 4,
    (lambda: nn.Linear(WIDTH, WIDTH, bias=False), lambda m, h: m(h)),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: functional.linear(h, m.weight.T, m.bias)),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: m(h) + functional.linear(h.sin(), m.weight)),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: m(h) * m.bias),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: m(h).tanh() @ m.weight),
    (lambda: nn.Linear(WIDTH, 2 * WIDTH), lambda m, h: functional.glu(m(h))),
    (lambda: nn.Linear(WIDTH, 2 * WIDTH), lambda m, h: functional.linear(h, m.weight[:WIDTH])),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: torch.vmap(m)(h)),
    (lambda: nn.Conv1d(WIDTH, WIDTH, 1), lambda m, h: m(h.mT).mT),
    (lambda: nn.Conv1d(1, 1, 3, padding=1), lambda m, h: m(h.reshape(-1, 1, WIDTH)).view_as(h)),
    (lambda: nn.Conv2d(1, 1, (1, 3), padding=(0, 1)), lambda m, h: m(h[:, None])[:, 0]),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: h @ m.weight / 2 + m.bias),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: torch.einsum("oi,...i", m.weight, h) - m.bias),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: h @ m.weight.tril() * (1 + m.bias)),
    (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: h * m.bias.expand(h.shape) + m.weight[0]),
    (lambda: nn.Embedding(TIME, WIDTH), lambda m, h: h + m(torch.tensor([1, 2])).sum(0)),
    (
        lambda: nn.MultiheadAttention(WIDTH, 1),
        lambda m, h: m(*[h.flatten(0, 1)[None]] * 3)[0].view_as(h),
    ),
    (lambda: nn.LayerNorm(WIDTH), lambda m, h: m(h)),
    (lambda: nn.BatchNorm1d(WIDTH), lambda m, h: m(h.mT).mT),
]


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kinds = rng.choices(LAYERS, k=rng.randint(1, 3))
        self.layers = nn.ModuleList(make() for make, _ in kinds)
        self.head = nn.Linear(WIDTH, rng.randint(1, 3))
        self.blocks = []
        for index in [*range(len(kinds)), *rng.choices(range(len(kinds)), k=rng.randint(0, 1))]:
            self.blocks.append(
                (index, kinds[index][1], rng.choices(ARRANGEMENTS, k=rng.randint(1, 2)))
            )
        self.ending = rng.choice(["pool", "first", "all", "late pool", "chunked", "derivative"])
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.7)

    def forward(self, h):
        for index, apply, arrangements in self.blocks:
            h = self._arranged(self.layers[index], apply, arrangements, h).tanh()
        if self.ending == "derivative":
            return differentiated(self.head, h).mean(1)
        if self.ending == "chunked":
            return chunked(self.head, h.mean(1))
        if self.ending == "late pool":
            return time_first(self.head, h).mean(1)
        return self.head({"pool": h.mean(1), "first": h[:, 0], "all": h}[self.ending])

    def _arranged(self, layer, apply, arrangements, h):
        if not arrangements or h.shape[1:] != (TIME, WIDTH):
            return apply(layer, h)
        outer, *inner = arrangements
        inner = [] if outer is time_first else inner  # they would take time for the rows
        return outer(lambda x: self._arranged(layer, apply, inner, x), h)
