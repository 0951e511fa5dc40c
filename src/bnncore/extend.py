"""All that an extension needs: a likelihood, a structure, a layer rule or a tap.

The built-in ones are written with these names alone. The manual's page on extensions walks through
one of each.
"""

from bnncore.arrays.inputs import copy
from bnncore.backend import backend_of, hookimpl, register, unregister
from bnncore.backend.records import record
from bnncore.errors import warn
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian, stack_rows
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.linalg import nan_unless, project, transpose, with_ones
from bnncore.networks.tap import (
    Linearization,
    Part,
    Tap,
    count_rows,
    require_arguments,
    select,
    with_row_axis,
)
from bnncore.typing import Array

__all__ = [
    "Array",
    "DenseJacobian",
    "DirectJacobian",
    "FactoredJacobian",
    "Jacobian",
    "Likelihood",
    "Linearization",
    "Part",
    "Tap",
    "backend_of",
    "copy",
    "count_rows",
    "hookimpl",
    "nan_unless",
    "project",
    "record",
    "register",
    "require_arguments",
    "select",
    "stack_rows",
    "transpose",
    "unregister",
    "warn",
    "with_ones",
    "with_row_axis",
]
