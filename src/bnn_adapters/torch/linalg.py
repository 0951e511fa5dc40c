"""The namespace's ``linalg``, without Jacobi's method, which on CUDA loses two digits.

torch takes it for every SVD, and for the eigenvalues of float32 matrices of 32 to 512 rows. At
those sizes float64 is also the faster.
"""

from typing import Any

import torch
from array_api_compat.torch.linalg import *  # noqa: F403
from torch import Tensor


def _for_eigenvalues(x: Tensor) -> Tensor:
    return x.double() if x.is_cuda and 32 <= x.shape[-1] <= 512 else x


def _in_dtype(found: Any, like: Tensor) -> Any:
    return found if found[0].dtype == like.dtype else type(found)([x.to(like) for x in found])


def eigh(x: Tensor, /) -> Any:
    return _in_dtype(torch.linalg.eigh(_for_eigenvalues(x)), x)


def eigvalsh(x: Tensor, /) -> Any:
    return torch.linalg.eigvalsh(_for_eigenvalues(x)).to(x.dtype)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> Any:
    if not x.is_cuda:
        return torch.linalg.svd(x, full_matrices)
    found = torch.linalg.svd(x.double(), full_matrices, driver="gesvd")  # float32 falls just short
    return _in_dtype(found, x)
