"""Compiling quickly, and compiling once for all traces of the same function."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend import core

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


def is_eager() -> bool:
    """Whether no transformation is tracing the present code."""
    return bool(core.get_opaque_trace_state() == _EAGER)


def entries(jaxpr: core.Jaxpr) -> int:
    """The number of entries in all the arrays that a program makes."""
    total = 0
    for step in jaxpr.eqns:
        inner = sum(map(entries, core.jaxprs_in_params(step.params)))
        total += inner or sum(getattr(x.aval, "size", 0) for x in step.outvars)
    return total


def quick_jit(function: Callable[..., T], size: int) -> Callable[..., T]:
    """``jax.jit`` for eager calls of a program that makes `size` entries.

    On the CPU, XLA's usual effort takes far longer than it could save in a program that small.
    """
    if jax.default_backend() != "cpu":
        return jax.jit(function)
    options = {
        "xla_backend_optimization_level": int(size > _TINY),
        "xla_cpu_use_fusion_emitters": False,
    }
    quick, usual = jax.jit(function, compiler_options=options), jax.jit(function)

    def call(*arrays: object) -> T:
        nonlocal quick
        try:
            return cast("T", quick(*arrays))
        except jax.errors.JaxRuntimeError as error:
            if "compile option" not in str(error):
                raise
        quick = usual  # XLA's options change between its versions
        return cast("T", usual(*arrays))

    return call


def shared(key: Hashable, new: T) -> T:
    """What was recently stored under this `key`, or else `new`, which is then stored."""
    with _lock:
        found = _shared[key] = _shared.pop(key, new)
        if len(_shared) > _KEPT:
            _shared.popitem(last=False)
    return cast("T", found)


def frozen(constant: T) -> T:
    """A constant of a trace that may be kept. A trace shares a NumPy array with its owner."""
    if isinstance(constant, np.ndarray) and constant.size <= _LARGEST_CONSTANT:
        return constant if jax.typeof(constant).weak_type else cast("T", constant.copy())
    return constant


def _array_key(x: Any) -> Hashable:
    if np.size(x) > _LARGEST_CONSTANT:
        raise TypeError("A large constant must not be kept alive.")
    host = np.asarray(x)  # a tracer or a random key raises a TypeError too
    return host.dtype, host.shape, host.tobytes()


def _derivative_key(eqn: core.JaxprEqn) -> Hashable:
    """A key for the first derivative of an operation that has a custom one."""
    if "jvp_jaxpr_fun" not in eqn.params:
        raise TypeError("A custom backward pass has no jaxpr.")
    zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    jaxpr, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*zeros)
    return _key(core.ClosedJaxpr(jaxpr, constants), False)


def _key(x: object, with_gradient: bool) -> Hashable:
    """A key for a jaxpr, or for a parameter of one of its operations."""
    if isinstance(x, core.ClosedJaxpr):
        return _key(x.jaxpr, with_gradient), *map(_array_key, x.consts)
    if isinstance(x, tuple | list):
        return type(x), *(_key(item, with_gradient) for item in x)
    if not isinstance(x, core.Jaxpr):
        return type(x), x
    numbers: dict[core.Var, int] = {}

    def read(var: core.Var | core.Literal) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _array_key(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def step(eqn: core.JaxprEqn) -> Hashable:
        params = [(k, _key(v, with_gradient)) for k, v in eqn.params.items() if k not in _RULES]
        rule = _derivative_key(eqn) if with_gradient and len(params) < len(eqn.params) else None
        return eqn.primitive, rule, *map(read, eqn.invars), *params, *map(read, eqn.outvars)

    return *map(read, [*x.constvars, *x.invars]), *map(step, x.eqns), *map(read, x.outvars)


def fingerprint(program: core.ClosedJaxpr, with_gradient: bool) -> Hashable | None:
    """A key that two traces share only if they compute the same, or None if there is none.

    The function that was traced would be no safe key, since what it closes over may have changed.
    """
    try:
        key = _key(program, with_gradient)
        hash(key)
    except Exception:  # whatever is wrong with the function itself shows when it is used
        return None
    return key


def is_short(program: core.ClosedJaxpr) -> bool:
    """Whether to compile it whole. The repeated operations of a long one compile faster apart."""
    return len(program.eqns) <= _LONGEST


def run_traced(
    use: Callable[..., T], program: core.ClosedJaxpr, *arguments: object, with_gradient: bool
) -> T:
    """``use(program, *arguments)``. A short one is compiled, unless that trace has been before."""
    run: Callable[..., T] = functools.partial(use, program)
    if is_short(program) and is_eager() and (key := fingerprint(program, with_gradient)):
        form = jax.tree.structure(arguments)
        run = shared((use, form, key), quick_jit(run, entries(program.jaxpr)))
    return run(*arguments)


def evaluate(program: core.ClosedJaxpr, *arguments: object) -> jax.Array:
    """The only result of a `program` that was traced with such `arguments`."""
    return cast("jax.Array", core.jaxpr_as_fun(program)(*jax.tree.leaves(arguments))[0])
