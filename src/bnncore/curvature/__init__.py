"""Structures for the Gauss-Newton matrix of one block of parameters, one a file."""

from bnncore.curvature.base import Curvature
from bnncore.curvature.diagonal import DiagonalCurvature
from bnncore.curvature.full import FullCurvature, RowCurvature
from bnncore.curvature.kronecker import KroneckerCurvature
from bnncore.curvature.lowrank import LowRankCurvature
from bnncore.curvature.qr import QRCurvature

__all__ = [
    "Curvature",
    "DiagonalCurvature",
    "FullCurvature",
    "KroneckerCurvature",
    "LowRankCurvature",
    "QRCurvature",
    "RowCurvature",
]
