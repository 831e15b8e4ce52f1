"""Platform-specific implementations. No other package depends on which platform it runs on."""

from hdjax._backends.context import get_backend, matmul, use_backend
from hdjax._backends.cpu import CpuBackend
from hdjax._backends.gpu import GpuBackend
from hdjax._backends.per_problem import describe_backend, per_problem
from hdjax._backends.reference import Backend

__all__ = [
    "Backend",
    "CpuBackend",
    "GpuBackend",
    "describe_backend",
    "get_backend",
    "matmul",
    "per_problem",
    "use_backend",
]
