"""Positions that do not mix share their backward passes, and give the same answers."""

import pytest
import torch
from torch import nn

from bnn_adapters.torch import fit_laplace
from bnncore.networks import passes

AFTER = {
    "scaled": lambda x: x / 2,
    "log-softmax": lambda x: x.log_softmax(-1),
    "barely mixed": lambda x: x + 1e-9 * x.roll(1, 1),
    "reversed": lambda x: x.flip(1),
}


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, x):
        return self.gain * x


class Tagger(nn.Sequential):
    def __init__(self, after):
        torch.manual_seed(0)
        hidden = nn.Linear(4, 4), nn.LayerNorm(4), Gain(), nn.Tanh()
        super().__init__(nn.Embedding(6, 4), *hidden, nn.Linear(4, 3))
        self.after = AFTER[after]
        self.double()

    def forward(self, x):
        return self.after(super().forward(x))


def fitted(model, length, **options):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randint(k, (3, length), generator=generator) for k in (6, 3))
    y[0, 2:] = -100
    given = {"likelihood": "classification", "prior_precision": 1.0, "shift_labels": False}
    laplace = fit_laplace(model, [(x, y)], **given, **options)
    return laplace.predict(x), laplace.gauss_newton([(x, y)]) @ laplace.mean


@pytest.mark.parametrize("structure", ["full", "kron", "ekfac", "diag"])
@pytest.mark.parametrize("after", AFTER)
def test_the_answers_are_those_of_a_pass_for_each_output(after, structure, monkeypatch):
    found = fitted(Tagger(after), 5, subset="all", structure=structure)
    monkeypatch.setattr(passes, "are_apart", lambda *_: False)
    wanted = fitted(Tagger(after), 5, subset="all", structure=structure)
    torch.testing.assert_close(found[0].variance, wanted[0].variance, rtol=1e-11, atol=0)
    torch.testing.assert_close((found[0].probs, found[1]), (wanted[0].probs, wanted[1]))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_the_passes_do_not_grow_with_the_length(subset, monkeypatch):
    counts, along = [], passes.NetworkRun.along_rows
    monkeypatch.setattr(
        passes.NetworkRun, "along_rows", lambda run, u: counts.append(u.shape[1]) or along(run, u)
    )
    fitted(Tagger("scaled"), 300, subset=subset)
    assert sum(counts) < 20


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 5), nn.LayerNorm((5, 3)), nn.BatchNorm1d(5)])
def test_a_normalisation_along_the_positions_keeps_them_together(norm, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 3), norm, nn.Tanh()).double()
    found = fitted(model, 5, subset=["1"], structure="full")[0].variance
    monkeypatch.setattr(passes, "are_apart", lambda *_: False)
    torch.testing.assert_close(found, fitted(model, 5, subset=["1"], structure="full")[0].variance)
