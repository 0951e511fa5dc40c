"""Operations that ONNX or its runtime lacks, in terms of those that it has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten


def _by_inverse(a: Tensor, b: Tensor, **options: Any) -> Any:
    """A triangular solve as a product. The inverse is then computed only once."""
    if isinstance(b.shape[-1], int):
        return NotImplemented
    return torch.linalg.solve_triangular(a, torch.eye(len(a)).to(a), **options) @ b


def _by_transposed_convolution(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """A convolution's gradient in its input `x`. No weight needs one here."""
    _, stride, padding, dilation, transposed, _, groups, _ = options

    def convolved(*extra: int) -> Any:
        settings = stride, padding, dilation, not transposed, extra, groups
        return _ATEN.convolution(gradient, weight, None, *settings)

    # A stride may leave the last entries out, and the padding of an output may add some.
    gaps = [a - b for a, b in zip(x.shape[2:], convolved(0).shape[2:], strict=True)]
    found = convolved(*(max(gap, 0) for gap in gaps))
    return found[(..., *map(slice, x.shape[2:]))], None, None


def _by_steps(x: Tensor, *arguments: Any) -> Any:
    """One direction of an LSTM's layer, step by step."""
    names = (own.name for own in _ATEN.mkldnn_rnn_layer.default._schema.arguments[1:])
    given = dict(zip(names, arguments, strict=True))
    weights, steps, found = arguments[: 4 if given["has_biases"] else 2], range(x.shape[0]), {}
    hidden, cell = (own.reshape(x.shape[1], -1) for own in (given["hx_"], given["cx_"]))
    for t in reversed(steps) if given["reverse"] else steps:
        hidden, cell = torch.lstm_cell(x[t], (hidden, cell), *weights)
        found[t] = hidden
    return torch.stack([found[t] for t in steps]), hidden[None], cell[None], x.new_empty(0)


def rewrites() -> dict[Any, Callable[..., Any]]:
    """A table of decompositions for ``make_fx``."""
    from torch._decomp import core_aten_decompositions  # it takes a second to import

    known = core_aten_decompositions().items()
    return {op: own for op, own in known if "backward" in str(op) or "softplus" in str(op)} | {
        _ATEN.linalg_solve_triangular.default: _by_inverse,
        _ATEN.convolution_backward.default: _by_transposed_convolution,
        _ATEN.mkldnn_rnn_layer.default: _by_steps,
    }
