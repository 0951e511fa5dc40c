"""What an author of a likelihood, a structure, a layer rule or a tap needs.

The manual's page on extensions walks through one of each.
"""

from bnncore.backend import backend_of, hookimpl, register, unregister
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.blocks import BlockOperator
from bnncore.curvature.diagonal import Diagonal, DiagonalCurvature, DiagonalOperator
from bnncore.curvature.ekfac import CorrectedKronecker
from bnncore.curvature.full import Full, RowOperator
from bnncore.curvature.kernel import Kernel
from bnncore.curvature.kronecker import Kronecker, KroneckerOperator
from bnncore.curvature.lowrank import LowRank
from bnncore.curvature.operator import DenseOperator, Operator
from bnncore.factors.base import Basis, Factor, Spectrum
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.root import Root
from bnncore.likelihoods.averaged import AveragedLikelihood
from bnncore.likelihoods.base import Likelihood, Moments
from bnncore.likelihoods.roots import DiagonalRoot, SoftmaxRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.likelihoods.special import incomplete_beta, incomplete_gamma, log_gamma
from bnncore.maths.integration import log_integral, quadrature_rule
from bnncore.maths.linalg import transpose, with_ones
from bnncore.networks.calling import count_rows, require_arguments, select, with_row_axis
from bnncore.networks.checks import GradientCheck, require_independent, require_repeatable
from bnncore.networks.interface import fit_tap
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part
from bnncore.networks.tap import Linearization, Tap
from bnncore.networks.uses import LayerUses
from bnncore.rules.base import LayerCall, LayerRule, WeightLayout
from bnncore.rules.book import RuleBook, RuleMatch
from bnncore.rules.convolution import patches
from bnncore.typing import Array

__all__ = [
    "Array",
    "AveragedLikelihood",
    "Basis",
    "BlockOperator",
    "Call",
    "CorrectedKronecker",
    "Curvature",
    "DenseJacobian",
    "DenseOperator",
    "Diagonal",
    "DiagonalCurvature",
    "DiagonalOperator",
    "DiagonalRoot",
    "Factor",
    "FactoredJacobian",
    "Full",
    "GradientCheck",
    "Jacobian",
    "Kernel",
    "Kronecker",
    "KroneckerOperator",
    "LayerCall",
    "LayerRule",
    "LayerUses",
    "Likelihood",
    "Linearization",
    "LowRank",
    "Moments",
    "Operator",
    "ParameterOrder",
    "Part",
    "Root",
    "RowOperator",
    "RuleBook",
    "RuleMatch",
    "ScalarLikelihood",
    "SoftmaxRoot",
    "Spectrum",
    "Structure",
    "Tap",
    "WeightLayout",
    "backend_of",
    "count_rows",
    "fit_tap",
    "hookimpl",
    "incomplete_beta",
    "incomplete_gamma",
    "log_gamma",
    "log_integral",
    "patches",
    "quadrature_rule",
    "record",
    "register",
    "require_arguments",
    "require_independent",
    "require_repeatable",
    "select",
    "transpose",
    "unregister",
    "with_ones",
    "with_row_axis",
]
