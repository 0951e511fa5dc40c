"""A first look at a model: which of its parameters reach the outputs, and which are the last."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.inputs import named_tensors, run_model, tensors_in, unwrapped
from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.tap.calls import Call
from bnn_adapters.torch.tap.graph import Graph
from bnn_adapters.torch.tap.matcher import ELEMENTWISE
from bnn_adapters.torch.tap.recorder import Recorder
from bnn_adapters.torch.tap.runner import Runner
from bnncore.networks.calling import count_rows
from bnncore.networks.last_layers import Lineage
from bnncore.networks.whole import Whole

_PRODUCTS = re.compile(
    "(bi)?linear|r?matmul|(add|b|badd?b)?mm|(add)?mv|einsum|tensordot|inner|linalg_vecdot|cdist"
    "|cosine_similarity|conv(_transpose)?[123]d"
)
_SIDE_BY_SIDE = re.compile(
    "(con)?cat(enate)?|(h|v|d|column_)?stack|where|setitem|index_(put|copy)|(masked_)?scatter|copy"
)
_PICKS = ("getitem", "index_select", "gather", "take_along_dim", "embedding")
_RESHAPES = ("sum", "squeeze", "view", "reshape", "getitem")


class _Known(NamedTuple):
    """A tensor. It is made of some `weights` alone, or the data picked it out of them.

    If it is a layer's own output, a bias that is added to it joins the parameters in `layer`.
    """

    tensor: Tensor
    is_data: bool = False
    weights: frozenset[str] = frozenset()
    lineage: Lineage = Lineage()
    layer: set[str] | None = None


class _Layers(TorchFunctionMode):
    """Follows the `calls` of layers, which are where data meet a matrix of the `parameters`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], own: Iterable[Tensor], inputs: object
    ) -> None:
        super().__init__()
        self.calls, self._latest = list[set[str]](), Lineage()
        self._rows = None if isinstance(inputs, Whole) else count_rows(named_tensors(inputs))
        self._known = {id(x): _Known(x) for x in own}
        self._known |= {id(x): _Known(x, True) for x in tensors_in(inputs)}
        self._known |= {id(p): _Known(p, False, frozenset({k})) for k, p in parameters.items()}

    def last(self, outputs: Tensor) -> list[set[str]]:
        lineage = self._of(outputs).lineage
        return (lineage if lineage.last else self._latest).last_of(self.calls)

    def _of(self, x: Tensor) -> _Known:
        """What was made out of sight, as by TorchScript or NumPy, may follow the latest layer."""
        if self._rows is None and x.grad_fn is None:  # a whole batch may hold it out of sight
            return self._known.get(id(x), _Known(x, True))
        hidden = x.grad_fn is not None or x.shape[:1] == (self._rows,) or not untransformed()
        return self._known.get(
            id(x), _Known(x, True, lineage=self._latest) if hidden else _Known(x)
        )

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        call = Call.of(func, args, kwargs or {})
        operands = [] if call.name.endswith("_like") else list(map(self._of, call.operands()))
        result = call.run()
        results = tensors_in([args[0], args[0]._base] if call.in_place else result)
        if results and (operands or call.name not in ("tensor", "as_tensor", "asarray")):
            known = self._follow(call.name, operands, results[0])
            for x in results:
                own = known if x.is_floating_point() or x.is_complex() else _Known(x, known.is_data)
                if call.in_place and x is not args[0]:  # only a part of it was written
                    own = own._replace(lineage=Lineage.of([own.lineage, self._of(x).lineage], True))
                self._known[id(x)] = own._replace(tensor=x)
        return result

    def _follow(self, name: str, operands: list[_Known], result: Tensor) -> _Known:
        fixed = [x for x in operands if not x.is_data and x.weights]
        matrix = any(x.tensor.squeeze().ndim > 1 for x in fixed)
        weights = frozenset[str]().union(*(x.weights for x in (fixed if matrix else operands)))
        if not any(x.is_data for x in operands):
            return _Known(result, False, frozenset[str]().union(*(x.weights for x in operands)))
        lineage = Lineage.of([x.lineage for x in operands])
        if _SIDE_BY_SIDE.fullmatch(name):  # a parameter may be an output by itself
            own = [x.lineage for x in operands] + [self._layer(x.weights, Lineage()) for x in fixed]
            return _Known(result, True, lineage=Lineage.of(own, side_by_side=True))
        picks = bool(fixed) and name in _PICKS
        if lineage.last and (name in ELEMENTWISE or name.endswith("_norm")):
            # Pairing the data with each entry of a matrix is a product, whose sum comes later.
            matrix &= all(x.tensor.numel() < result.numel() for x in operands)
        kept = weights if picks or len(operands) == 1 else frozenset()
        if matrix or (weights and _PRODUCTS.fullmatch(name)):
            return _Known(result, True, kept, self._layer(weights, lineage), self.calls[-1])
        layer = next((x.layer for x in operands if x.layer), None)
        if layer and name == "add":
            layer |= weights
        elif not (len(operands) == 1 and name in _RESHAPES):
            layer = None
        return _Known(result, True, kept, lineage, layer)

    def _layer(self, weights: Collection[str], lineage: Lineage) -> Lineage:
        self.calls.append(set(weights))
        self._latest = lineage.through(len(self.calls) - 1)
        return self._latest


def by_any_name(model: nn.Module) -> dict[str, str]:
    """The parameters' own names, under all their names with and without the model's wrappers."""
    names = {id(p): name for name, p in model.named_parameters()}
    return {
        name: names[id(p)]
        for named in (unwrapped(model), model)
        for name, p in named.named_parameters(remove_duplicate=False)
    }


class Survey(NamedTuple):
    """The parameters that a pass has `touched`, that have `reached` its outputs, and the `last`.

    If the model `reads_data`, they may be others for other rows.
    """

    touched: set[str]
    reached: set[str]
    last: set[str]
    reads_data: bool

    @classmethod
    def of(cls, runner: Runner, inputs: object, trainable: Collection[str]) -> "Survey":
        """A layer also gets the loose parameters of its module, such as a temperature."""
        trail, arguments = runner.copy(trainable), runner.arguments(inputs)
        aliases, siblings = by_any_name(trail.model), dict[str, set[str]]()
        biases = dict[str, set[str]]()
        for path, module in trail.model.named_modules():
            is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
            if not is_list and set(module._modules.keys()) <= {"parametrizations"}:
                own = {aliases[name] for name, _ in module.named_parameters(path)}
                siblings |= {aliases[name]: own for name, _ in module.named_parameters(path)}
            elif path and isinstance(inputs, Whole):  # a graph layer holds its linear map's bias
                own = {aliases[k] for k, p in module.named_parameters(path, False) if p.ndim == 1}
                biases |= {aliases[name]: own for name, _ in module.named_parameters(path)}
        # A frozen matrix that is no module's weight is a constant, such as a fixed projection.
        weights = {k: p for k, p in trail.parameters.items() if k in trainable or k in siblings}
        free = {name: trail.parameters[name] for name in trainable}
        with (
            _Layers(weights, trail.own.values(), arguments) as layers,
            Recorder(trail, arguments, free, (), 0, True) as recorder,
        ):
            outputs = run_model(trail.model, arguments, runner.heads)
        last, reached = set[str]().union(*layers.last(outputs)), Graph(outputs).reached(free)
        last |= (
            set[str]().union(*(siblings.get(name, ()) for name in last)).difference(*layers.calls)
        )
        last |= set[str]().union(*(biases.get(name, ()) for name in last))
        reached |= set(free) if trail.is_scripted else recorder.inside_functions
        return cls(trail.touched, reached, last, recorder.reads_data)
