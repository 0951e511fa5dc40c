"""Structures for the Gauss-Newton matrix of one block of parameters, one a file."""

from bnncore.laplace.curvature.base import Curvature
from bnncore.laplace.curvature.diagonal import DiagonalCurvature
from bnncore.laplace.curvature.full import FullCurvature, RowCurvature
from bnncore.laplace.curvature.kronecker import KroneckerCurvature
from bnncore.laplace.curvature.lowrank import LowRankCurvature
from bnncore.laplace.curvature.qr import QRCurvature

__all__ = [
    "Curvature",
    "DiagonalCurvature",
    "FullCurvature",
    "KroneckerCurvature",
    "LowRankCurvature",
    "QRCurvature",
    "RowCurvature",
]
