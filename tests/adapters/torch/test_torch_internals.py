"""The private calls of torch that have no public equivalent. The session `lowest` can run these."""

import pytest
import torch
from torch.autograd import forward_ad

from bnn_adapters.torch.primitives import untransformed
from bnncore.backend import get_backend


def dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("transform", "wanted"),
    [
        (lambda f, x: f(x), (True, True, "fast")),
        (lambda f, x: f(x.requires_grad_()), (True, True, "smooth")),
        (dual, (False, True, "smooth")),
        (lambda f, x: torch.vmap(f)(x), (False, False, "smooth")),
        (lambda f, x: torch.func.grad(f)(x), (False, False, "smooth")),
        (lambda f, x: torch.func.jvp(f, (x,), (x,)), (False, False, "smooth")),
    ],
)
def test_each_transform_is_noticed(transform, wanted):
    ops, seen = get_backend("torch"), []

    def look(x):
        form = ops.differentiable(lambda _: "fast", lambda _: "smooth", x)
        seen.append((untransformed(), ops.readable(x), form))
        return x.sum()

    transform(look, torch.ones(2))
    assert seen == [wanted]
    assert untransformed()
