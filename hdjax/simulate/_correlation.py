"""Correlating independent normal variables along their last axis, in linear time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._backends import matmul
from hdjax._core.failure import Checks, build_checks, mask_invalid_result, replace_invalid_inputs
from hdjax._core.inputs import Data
from hdjax.simulate._arguments import as_float_scalar

CORRELATIONS = ("independent", "ar1", "equicorrelated")
_BLOCK_SIZE = 32


def as_rho(rho: Data, kind: str) -> Any:
    """Convert ``rho``, which must be given if and only if ``kind`` uses it."""
    if kind in CORRELATIONS[1:]:
        if rho is None:
            raise TypeError(f"{kind!r} needs a correlation; pass rho")
        return as_float_scalar("rho", rho)
    if rho is not None:
        raise TypeError(f"rho applies to 'ar1' and 'equicorrelated' only, not to {kind!r}")
    return None


def build_empty_checks() -> Checks:
    return build_checks({"": True})


def apply_correlation(Z: jax.Array, kind: str, rho: jax.Array | None) -> tuple[jax.Array, Checks]:
    """Correlate ``Z`` linearly, preserving unit variances. An invalid ``rho`` gives NaN."""
    if rho is None:
        return Z, build_empty_checks()
    size = Z.shape[-1]
    min_rho = -1.0 if kind == "ar1" else -1 / max(size - 1, 1)
    checks = build_checks({f"rho must be from {min_rho:.4g} to 1": (rho >= min_rho) & (rho <= 1)})
    rho = replace_invalid_inputs(checks.ok, rho)
    if kind == "ar1":
        innovation = jnp.where(jnp.arange(size) == 0, 1, jnp.sqrt(1 - rho**2))
        return mask_invalid_result(checks.ok, _solve_recurrence(Z * innovation, rho)), checks
    # The symmetric square root, which unlike a shared factor also allows a negative rho.
    individual_scale, mean_scale = jnp.sqrt(1 - rho), jnp.sqrt(jnp.maximum(1 + (size - 1) * rho, 0))
    return mask_invalid_result(
        checks.ok,
        individual_scale * Z + (mean_scale - individual_scale) * Z.mean(-1, keepdims=True),
    ), checks


def compute_quadratic_form(v: jax.Array, kind: str, rho: jax.Array | None) -> jax.Array:
    """Return ``v' C v`` for the correlation matrix ``C``, summed over the leading axes of ``v``."""
    if rho is None:
        return (v**2).sum()
    if kind == "ar1":
        # The weight of each innovation, so that no term is negative.
        squares = _solve_recurrence(v, rho) ** 2
        return (1 - rho**2) * squares[..., :-1].sum() + squares[..., -1].sum()
    mean, size = v.mean(-1, keepdims=True), v.shape[-1]
    return (1 - rho) * ((v - mean) ** 2).sum() + (1 + (size - 1) * rho) * size * (mean**2).sum()


def _solve_recurrence(inputs: jax.Array, rho: jax.Array) -> jax.Array:
    """Solve ``x[j] = rho * x[j - 1] + inputs[j]``: by matmul in blocks, recursively across."""
    *batch_shape, size = inputs.shape
    width = min(size, _BLOCK_SIZE)
    powers = jnp.cumprod(jnp.where(jnp.arange(width + 1) == 0, 1, rho))
    lag = np.arange(width) - np.arange(width)[:, None]
    impulse_response = jnp.where(lag >= 0, powers[np.abs(lag)], 0)
    if size == width:
        return matmul(inputs, impulse_response)
    batch_padding = [(0, 0)] * len(batch_shape)
    blocks = jnp.pad(inputs, [*batch_padding, (0, -size % width)]).reshape(*batch_shape, -1, width)
    block_solutions = matmul(blocks, impulse_response)
    carry = jnp.pad(
        _solve_recurrence(block_solutions[..., :-1, -1], powers[-1]), [*batch_padding, (1, 0)]
    )
    return (block_solutions + carry[..., None] * powers[1:]).reshape(*batch_shape, -1)[..., :size]
