"""A training step of BayesianLinear(1024, 1024) on 256 rows, KL included, against bensemble's."""

import torch
from bensemble.layers import BayesianLinear as Peer
from common import race, show

from bnn_adapters.torch import BayesianLinear

x, y = torch.randn(256, 1024), torch.randn(256, 1024)


def step(layer, wrap=lambda function: function):
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-6)
    loss = wrap(lambda: (layer(x) - y).square().mean() + layer.kl_divergence() / 50_000)

    def run():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return run


if __name__ == "__main__":
    compiled = step(BayesianLinear(1024, 1024), torch.compile(fullgraph=True))
    theirs, eager, fused = race(
        step(Peer(1024, 1024)), step(BayesianLinear(1024, 1024)), compiled, rounds=100
    )
    show("bensemble", f"{theirs * 1e3:.1f} ms")
    show("ours, over bensemble's time", f"{eager / theirs:.2f} ({eager * 1e3:.1f} ms)", "1")
    show("ours compiled, over bensemble's time", f"{fused / theirs:.2f} ({fused * 1e3:.1f} ms)")
