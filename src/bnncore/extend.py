"""All that an extension needs: a likelihood, a structure, a layer rule or a tap.

The built-in ones are written with these names alone. The manual's page on extensions walks through
one of each.
"""

from bnncore.arrays.inputs import copy
from bnncore.backend import backend_of, hookimpl, register, unregister
from bnncore.backend.records import record
from bnncore.errors import warn
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.convolution import patches
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian, stack_rows
from bnncore.jacobians.rulebook import RuleBook, RuleMatch, Rules
from bnncore.jacobians.rules import LayerCall, LayerRule, WeightKind, WeightLayout
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.linalg import nan_unless, project, transpose, with_ones
from bnncore.networks.checks import GradientCheck, require_independent, require_repeatable
from bnncore.networks.fitting import Settings, summarize_model
from bnncore.networks.laplace import require_detached
from bnncore.networks.tap import (
    Linearization,
    Part,
    Tap,
    count_rows,
    require_arguments,
    select,
    with_row_axis,
)
from bnncore.networks.uses import LayerUses
from bnncore.typing import Array

__all__ = [
    "Array",
    "DenseJacobian",
    "DirectJacobian",
    "FactoredJacobian",
    "GradientCheck",
    "Jacobian",
    "LayerCall",
    "LayerRule",
    "LayerUses",
    "Likelihood",
    "Linearization",
    "Part",
    "RuleBook",
    "RuleMatch",
    "Rules",
    "Settings",
    "Tap",
    "WeightKind",
    "WeightLayout",
    "backend_of",
    "copy",
    "count_rows",
    "hookimpl",
    "nan_unless",
    "patches",
    "project",
    "record",
    "register",
    "require_arguments",
    "require_detached",
    "require_independent",
    "require_repeatable",
    "select",
    "stack_rows",
    "summarize_model",
    "transpose",
    "unregister",
    "warn",
    "with_ones",
    "with_row_axis",
]
