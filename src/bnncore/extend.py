"""All that an extension needs: a likelihood, a structure, a layer rule or a tap.

The built-in ones are written with these names alone. The manual's page on extensions walks through
one of each.
"""

from bnncore.arrays.inputs import (
    Call,
    accept,
    check_integer,
    check_number,
    check_option,
    copy,
    same_shape,
)
from bnncore.arrays.memory import capacity, reserve
from bnncore.backend import backend_of, get_backend, hookimpl, register, unregister
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.choice import StructureLike
from bnncore.curvature.diagonal import Diagonal, DiagonalCurvature
from bnncore.curvature.ekfac import CorrectedKronecker
from bnncore.curvature.full import Full, FullCurvature
from bnncore.curvature.kronecker import Kronecker, KroneckerCurvature
from bnncore.curvature.lowrank import LowRank
from bnncore.curvature.qr import QR
from bnncore.errors import warn
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.convolution import patches
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.jacobians.root import Root
from bnncore.jacobians.rulebook import RuleBook, RuleMatch, Rules
from bnncore.jacobians.rules import LayerCall, LayerRule, WeightKind, WeightLayout
from bnncore.jacobians.stacking import stack_rows
from bnncore.jacobians.tied import TiedJacobian, add_jacobians
from bnncore.jacobians.weight import WeightJacobian
from bnncore.likelihoods.base import Likelihood, Moments, weighted_sum
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.likelihoods.derived import DerivedLikelihood
from bnncore.likelihoods.prediction import noise_for_rows
from bnncore.likelihoods.roots import DiagonalRoot, SoftmaxRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.likelihoods.search import Ranking, ScoredRows, Search, candidate_sums, finite_losses
from bnncore.maths.axes import sum_by_row
from bnncore.maths.decompositions import graded_eigh, orthonormal_basis, triangular_root
from bnncore.maths.gaussian import log_density, mean_distance
from bnncore.maths.integration import log_integral, negligible_nats, quadrature_rule
from bnncore.maths.linalg import epsilon, nan_unless, project, transpose, with_ones
from bnncore.maths.nystrom import first_test_vectors, nystrom
from bnncore.maths.special import (
    log_mean_exp,
    log_sigmoid,
    log_softmax,
    normal_cdf,
    safe_log,
    safe_sqrt,
)
from bnncore.networks.calling import count_rows, require_arguments, select, with_row_axis
from bnncore.networks.checks import GradientCheck, require_independent, require_repeatable
from bnncore.networks.fitting import Settings, summarize_model
from bnncore.networks.interface import fit_tap
from bnncore.networks.laplace import fingerprint, require_detached
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part
from bnncore.networks.readout import Readout
from bnncore.networks.tap import Linearization, Tap
from bnncore.networks.uses import LayerUses
from bnncore.operators.base import USE_DIAGONAL, DenseOperator, Operator
from bnncore.operators.basis import Basis, Spectrum
from bnncore.operators.blocks import BlockOperator
from bnncore.operators.corrected import EigenOperator
from bnncore.operators.diagonal import DiagonalOperator
from bnncore.operators.factor import Factor
from bnncore.operators.kronecker import KroneckerOperator
from bnncore.operators.linear_map import LinearMap
from bnncore.operators.lowrank import LowRankOperator, RowOperator
from bnncore.operators.qr import QROperator
from bnncore.posterior.matrices import BlockMatrix, Precision
from bnncore.posterior.prior import PriorLike, WeightsLike
from bnncore.typing import Array

__all__ = [
    "QR",
    "USE_DIAGONAL",
    "Array",
    "Basis",
    "BlockMatrix",
    "BlockOperator",
    "Call",
    "CorrectedKronecker",
    "Curvature",
    "DenseJacobian",
    "DenseOperator",
    "DerivedLikelihood",
    "Diagonal",
    "DiagonalCurvature",
    "DiagonalOperator",
    "DiagonalRoot",
    "DirectJacobian",
    "EigenOperator",
    "Factor",
    "FactoredJacobian",
    "Full",
    "FullCurvature",
    "GradientCheck",
    "IndexedJacobian",
    "Jacobian",
    "Kronecker",
    "KroneckerCurvature",
    "KroneckerOperator",
    "LayerCall",
    "LayerRule",
    "LayerUses",
    "Likelihood",
    "LikelihoodLike",
    "LinearMap",
    "Linearization",
    "LowRank",
    "LowRankOperator",
    "Moments",
    "Operator",
    "ParameterOrder",
    "Part",
    "Precision",
    "PriorLike",
    "QROperator",
    "Ranking",
    "Readout",
    "Root",
    "RowOperator",
    "RuleBook",
    "RuleMatch",
    "Rules",
    "ScalarLikelihood",
    "ScoredRows",
    "Search",
    "Settings",
    "SoftmaxRoot",
    "Spectrum",
    "Structure",
    "StructureLike",
    "Tap",
    "TiedJacobian",
    "WeightJacobian",
    "WeightKind",
    "WeightLayout",
    "WeightsLike",
    "accept",
    "add_jacobians",
    "backend_of",
    "candidate_sums",
    "capacity",
    "check_integer",
    "check_number",
    "check_option",
    "copy",
    "count_rows",
    "epsilon",
    "fingerprint",
    "finite_losses",
    "first_test_vectors",
    "fit_tap",
    "get_backend",
    "graded_eigh",
    "hookimpl",
    "log_density",
    "log_integral",
    "log_mean_exp",
    "log_sigmoid",
    "log_softmax",
    "mean_distance",
    "nan_unless",
    "negligible_nats",
    "noise_for_rows",
    "normal_cdf",
    "nystrom",
    "orthonormal_basis",
    "patches",
    "project",
    "quadrature_rule",
    "record",
    "register",
    "require_arguments",
    "require_detached",
    "require_independent",
    "require_repeatable",
    "reserve",
    "safe_log",
    "safe_sqrt",
    "same_shape",
    "select",
    "stack_rows",
    "sum_by_row",
    "summarize_model",
    "transpose",
    "triangular_root",
    "unregister",
    "warn",
    "weighted_sum",
    "with_ones",
    "with_row_axis",
]
