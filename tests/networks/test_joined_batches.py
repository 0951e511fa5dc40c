"""A fit joins small batches, and nothing but its time may show that."""

from collections import UserList

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torch_models import Custom, batches, brute_force, gauss_newton, targets_for
from unit_level import fit_torch as fit_laplace

import bnncore


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def watched(function=lambda x: x):
    """A model, and the sizes of the batches that it has been given."""
    sizes = []
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return Custom(lambda m, x: sizes.append(len(x)) or m.net(function(x)), net=net).double(), sizes


def rows(count=41):
    return torch.randn(count, 3).double(), torch.randn(count, 2).double()


def fit(model, data, likelihood="regression", structure="full"):
    return fit_laplace(model, data, likelihood=likelihood, subset="all", structure=structure)


def curvature(laplace):
    identity = torch.eye(len(laplace.mean)).double()
    return laplace.precision @ identity - identity


def expected(model, x, y, likelihood="regression", weight=None):
    outputs, jacobian = brute_force(model, x, [name for name, _ in model.named_parameters()])
    jacobian = jacobian if weight is None else jacobian * weight.sqrt()[:, None, None]
    return gauss_newton(likelihood, outputs, jacobian, y)


@pytest.mark.parametrize("likelihood", ["regression", "classification", "binary"])
@pytest.mark.parametrize("loader", [False, True])
def test_joined_batches_give_the_curvature_of_their_rows(likelihood, loader):
    (model, sizes), (x, outputs) = watched(), rows()
    columns = x, targets_for(likelihood, outputs), torch.rand(41).double()
    data = DataLoader(TensorDataset(*columns), 4) if loader else batches(4, *columns)
    laplace = fit(model, data, likelihood)
    assert max(sizes) == 37  # all but the first batch
    assert_close(curvature(laplace), expected(model, x, columns[1], likelihood, columns[2]))


@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag"])
def test_batches_of_mixed_forms_equal_those_of_an_unknown_loader(structure):
    (model, sizes), (x, y) = watched(), rows()
    data = batches(4, x, y)
    data[3], data[4] = (*data[3], torch.rand(4, 2)), (*data[4], torch.rand(4))
    data[6] = data[6][0].numpy(), data[6][1].tolist()
    data[7] = {"x": data[7][0], "y": data[7][1]}
    data.insert(9, (x[:0], y[:0]))
    apart = fit(model, UserList(data), structure=structure)
    assert max(sizes) == 4
    joined = fit(model, data, structure=structure)
    assert max(sizes) > 4
    assert_close(curvature(joined), curvature(apart))
    assert_close(joined.log_marginal_likelihood(), apart.log_marginal_likelihood())


def test_a_loader_with_code_of_the_users_is_not_read_ahead():
    (model, sizes), dataset = watched(), TensorDataset(*rows())
    fit(model, DataLoader(dataset, 4, collate_fn=lambda items: default_collate(items)))
    fit(model, DataLoader(dataset, batch_sampler=[[0, 1, 2, 3]] * 5))
    fit(model, DataLoader(dataset, 4, sampler=range(41)))
    fit(model, DataLoader(list(dataset), 4))
    assert max(sizes) == 4


def test_a_loader_over_an_iterable_dataset():
    (model, _), (x, y) = watched(), rows()

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    assert_close(curvature(fit(model, DataLoader(Rows(), 4))), expected(model, x, y))


def test_a_loader_that_sets_the_model_up_for_each_batch_is_not_read_ahead():
    scale, (x, y) = [1.0], rows(16)

    class Tasks:
        def __iter__(self):
            for scale[0], batch in zip((1.0, 2.0, 3.0, 1.0), batches(4, x, y), strict=True):
                yield batch

    model, _ = watched(lambda x: x * scale[0])
    found = curvature(fit(model, Tasks()))
    scales = torch.tensor([1.0, 2.0, 3.0, 1.0]).repeat_interleave(4)
    assert_close(found, expected(model, x * scales[:, None], y))


def test_a_model_with_a_largest_batch_size_gets_the_batches_as_they_came():
    def at_most_four(x):
        assert len(x) <= 4
        return x

    (model, sizes), (x, y) = watched(at_most_four), rows()
    laplace, plain = fit(model, batches(4, x, y)), model.net
    assert 37 in sizes
    assert_close(curvature(laplace), expected(plain, x, y))


@pytest.mark.parametrize(("column", "name"), [(0, "inputs"), (1, "targets")])
def test_an_error_names_the_batch_and_the_row_as_they_came(column, name):
    columns = rows()
    columns[column][22, 1] = torch.nan
    with pytest.raises(bnncore.InvalidValueError, match=rf"In batch 5: {name}.* at \(2, 1\)"):
        fit(watched()[0], batches(4, *columns))


def test_the_memory_limit_bounds_a_joined_batch(memory_limit):
    model, sizes = watched()
    fit(model, batches(1000, *rows(20_000)), structure="kron")
    numbers_per_row = 3 + 4 + 4 + 2
    assert 1000 < max(sizes) < 2**20 / 8 / numbers_per_row


def largest_batch(model, data, **options):
    sizes = []
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    fit_laplace(
        model, [(x, torch.zeros(len(x), 2)) for x in data], likelihood="regression", **options
    )
    return max(sizes)


@pytest.mark.filterwarnings("ignore:.torch.jit.script")
@pytest.mark.parametrize("kind", ["plain", "recurrent", "scripted", "longer", "wide"])
def test_batches_whose_memory_is_unknown_or_large_are_not_joined(kind):
    """No axis has the length of the tap's probe, which would stop the joining by itself."""
    body = nn.LSTM(6, 6, batch_first=True) if kind == "recurrent" else nn.Tanh()
    body = torch.jit.script(body) if kind == "scripted" else body
    pick = (lambda h: h[0]) if kind == "recurrent" else (lambda h: h)
    model = Custom(lambda m, x: m.head(pick(m.body(x)).mean(1)), body=body, head=nn.Linear(6, 2))
    lengths = {"longer": [2, 50, 50, 50], "wide": [100_000] * 4}.get(kind, [5] * 4)
    largest = largest_batch(model, [torch.randn(4, length, 6) for length in lengths])
    assert largest == (12 if kind == "plain" else 4)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook", "ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["tensor", "retained", "module", "full"])
def test_a_hook_gets_ordinary_gradients(kind):
    seen, (x, y) = [], rows(8)

    def forward(m, x):
        hidden = m.first(x)
        if kind == "tensor" and hidden.requires_grad:
            hidden.register_hook(seen.append)
        if kind == "retained" and hidden.requires_grad:
            hidden.retain_grad()
            seen.append(hidden)
        return m.last(m.between(hidden))

    model = Custom(forward, first=nn.Linear(3, 4), between=nn.Tanh(), last=nn.Linear(4, 2)).double()
    if kind in ("module", "full"):
        name = f"register_{'full_' * (kind == 'full')}backward_hook"
        getattr(model.between, name)(lambda _, inputs, outputs: seen.append(outputs[0]))
    fit(model, [(x, y)])
    gradients = [x.grad for x in seen if x.grad is not None] if kind == "retained" else seen
    assert gradients
    assert not any(map(torch._C._functorch.is_batchedtensor, gradients))


@pytest.mark.filterwarnings("error")
def test_a_hook_on_a_parameter_sees_no_gradient_of_ours():
    model, (x, y) = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)).double(), rows()
    wanted, seen = fit(model, [(x, y)]).predict(x).variance, []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: seen.append(gradient.data))
    assert_close(fit(model, [(x, y)]).predict(x).variance, wanted)
    assert not seen


def test_anomaly_detection_finds_nothing_in_a_sound_model(recwarn):
    with torch.autograd.set_detect_anomaly(True):
        fit(watched()[0], [rows()])
    assert not [warning for warning in recwarn if "Error detected" in str(warning.message)]
