"""Compiling quickly, and compiling once for all traces of the same function."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bnncore.errors import warn

T = TypeVar("T")

_TINY = 2**19  # entries, which even unoptimised loops get through in about a millisecond
_LARGEST_CONSTANT = 2**16
_LONGEST = 200  # operations
_KEPT = 32
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
"""The parameters in which an operation holds its custom derivative. Each trace has new ones."""

with jax.core.eval_context():
    _EAGER = core.get_opaque_trace_state()
_lock = threading.Lock()
_shared: OrderedDict[Hashable, object] = OrderedDict()


class _NoKeyError(Exception):
    """A trace holds something that cannot be compared, or must not be kept alive."""


def is_eager() -> bool:
    """Whether no transformation is tracing the present code."""
    return bool(core.get_opaque_trace_state() == _EAGER)


def opened(program: core.ClosedJaxpr | core.Jaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A program's jaxpr and its constants. From JAX 0.11 the two classes are one."""
    if isinstance(program, core.ClosedJaxpr):
        return program.jaxpr, program.consts
    return program, ()


def entries(jaxpr: core.Jaxpr) -> int:
    """The number of entries in all the arrays that a program makes."""
    total = 0
    for step in jaxpr.eqns:
        inner = sum(map(entries, core.jaxprs_in_params(step.params)))
        arrays = (x.aval for x in step.outvars if isinstance(x.aval, jax.core.ShapedArray))
        total += inner or sum(x.size for x in arrays)
    return total


def quick_jit(function: Callable[..., T], size: int) -> Callable[..., T]:
    """``jax.jit`` for eager calls of a program that makes `size` entries.

    On the CPU, XLA's usual effort takes far longer than it could save in a program that small.
    """
    if jax.default_backend() != "cpu":
        return jax.jit(function)
    options = {"xla_backend_optimization_level": int(size > _TINY)}
    if jax.__version_info__ < (0, 12):
        options["xla_cpu_use_fusion_emitters"] = False
    quick, usual = jax.jit(function, compiler_options=options), jax.jit(function)

    def call(*arrays: object) -> T:
        nonlocal quick
        try:
            return cast("T", quick(*arrays))
        except jax.errors.JaxRuntimeError as error:
            if "compile option" not in str(error):
                raise
            warn(f"JAX {jax.__version__} will compile more slowly than bnncore expects: {error}")
        quick = usual
        return cast("T", usual(*arrays))

    return call


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """What was recently made under this `key`, or else what `make` gives, which is then stored."""
    with _lock:
        found = _shared[key] = _shared.pop(key) if key in _shared else make()
        if len(_shared) > _KEPT:
            _shared.popitem(last=False)
    return cast("T", found)


def frozen(constant: T) -> T:
    """A constant of a trace that may be kept. A trace shares a NumPy array with its owner."""
    if isinstance(constant, np.ndarray) and constant.size <= _LARGEST_CONSTANT:
        return constant if jax.typeof(constant).weak_type else cast("T", constant.copy())
    return constant


def _array_key(x: Any) -> Hashable:
    kind = jax.typeof(x)
    if isinstance(x, jax.core.Tracer) or not isinstance(kind, jax.core.ShapedArray):
        raise _NoKeyError
    if kind.size > _LARGEST_CONSTANT or jnp.issubdtype(kind.dtype, jax.dtypes.extended):
        raise _NoKeyError
    host = np.asarray(x)
    return host.dtype, host.shape, host.tobytes()


def _derivative(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """Trace the rule of a ``custom_jvp``."""
    zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    jaxpr, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*zeros)
    return core.ClosedJaxpr(jaxpr, constants)


def _derivative_key(eqn: core.JaxprEqn) -> Hashable:
    """A key for the first derivative of an operation that has a custom one."""
    if eqn.primitive.name != "custom_jvp_call":  # a custom backward pass has no jaxpr
        raise _NoKeyError
    try:
        rule = _derivative(eqn)
    except Exception as error:  # the model's own rule ran, and a fit may never need it
        _derivative(*jax.make_jaxpr(jax.nn.relu)(0.0).eqns)  # this fails only if JAX has changed
        raise _NoKeyError from error
    return _key(rule, False)


def _key(x: object, with_gradient: bool) -> Hashable:
    """A key for a jaxpr, or for a parameter of one of its operations."""
    if isinstance(x, tuple | list):
        return type(x), *(_key(item, with_gradient) for item in x)
    if not isinstance(x, core.ClosedJaxpr | core.Jaxpr):
        return type(x), x
    jaxpr, constants = opened(x)
    numbers: dict[core.Var, int] = {}

    def read(var: core.Var | core.Literal) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _array_key(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def step(eqn: core.JaxprEqn) -> Hashable:
        params = [(k, _key(v, with_gradient)) for k, v in eqn.params.items() if k not in _RULES]
        rule = _derivative_key(eqn) if with_gradient and len(params) < len(eqn.params) else None
        return eqn.primitive, rule, *map(read, eqn.invars), *params, *map(read, eqn.outvars)

    inputs = *map(_array_key, constants), *map(read, [*jaxpr.constvars, *jaxpr.invars])
    return *inputs, *map(step, jaxpr.eqns), *map(read, jaxpr.outvars)


def fingerprint(program: core.ClosedJaxpr, with_gradient: bool) -> Hashable | None:
    """A key that two traces share only if they compute the same, or None if there is none.

    The function that was traced would be no safe key, since what it closes over may have changed.
    """
    try:
        key = _key(program, with_gradient)
    except _NoKeyError:
        return None
    try:
        hash(key)
    except TypeError:  # a primitive of the model's own may have any parameter
        return None
    return key


def is_short(program: core.ClosedJaxpr) -> bool:
    """Whether to compile it whole. The repeated operations of a long one compile faster apart."""
    return len(program.eqns) <= _LONGEST


def compiled(
    use: Callable[..., T], program: core.ClosedJaxpr, with_gradient: bool
) -> Callable[..., T]:
    """``use(program, ...)``. A short one is compiled, unless that trace has been before."""
    run = functools.partial(use, program)
    if not (is_short(program) and is_eager() and (key := fingerprint(program, with_gradient))):
        return run
    return shared((use, key), lambda: quick_jit(run, entries(program.jaxpr)))


def evaluate(program: core.ClosedJaxpr, *arguments: object) -> jax.Array:
    """The only result of a `program` that was traced with such `arguments`."""
    return cast("jax.Array", core.jaxpr_as_fun(program)(*jax.tree.leaves(arguments))[0])
