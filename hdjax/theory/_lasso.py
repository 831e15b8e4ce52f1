"""The Lasso's oracle inequality, and the penalty that it requires."""

import jax
import jax.numpy as jnp

from hdjax._core.inputs import Data
from hdjax._numerics.arithmetic import safe_divide
from hdjax.theory._formula import AT_LEAST_ONE, NON_NEGATIVE, PROBABILITY, evaluate_formula


def lasso_lam(n: Data, p: Data, sigma: Data, *, failure_probability: Data = 0.05) -> jax.Array:
    """The penalty ``1.5 * sigma * sqrt(2 log(p / failure_probability) / n)``.

    For Gaussian noise and columns of mean square 1 it is an upper bound, except with that
    probability, on the ``1.5 * max|X.T @ noise| / n`` that ``lam`` must reach for
    ``lasso_oracle_bound``. It is conservative: tuned penalties are smaller.

    Example:
        >>> round(float(hdjax.theory.lasso_lam(100, 500, 1.0)), 3)
        0.644
    """
    return evaluate_formula(
        _compute_lam,
        n=(n, AT_LEAST_ONE),
        p=(p, AT_LEAST_ONE),
        sigma=(sigma, NON_NEGATIVE),
        failure_probability=(failure_probability, PROBABILITY),
    )


def lasso_oracle_bound(
    lam: Data, sparsity: Data, compatibility: Data, *, approximation_error: Data = 0
) -> jax.Array:
    """An upper bound on the Lasso's error ``|X @ (fitted coef - true coef)|^2 / n``.

    It is ``approximation_error + 4 * lam**2 * sparsity / compatibility``, and holds for every draw
    with ``lam >= 1.5 * max|X.T @ noise| / n``, and for any non-zero vector ``b`` to compare with.

    Args:
        lam: The Lasso's penalty.
        sparsity: The size of the support of ``b``.
        compatibility: ``compatibility(X, support).lower``. If it is 0 the bound is infinite.
        approximation_error: ``|X @ (b - true coef)|^2 / n``; 0 if ``b`` is the true coef.

    Example:
        >>> float(hdjax.theory.lasso_oracle_bound(0.5, 3, 0.5))
        6.0
    """
    return evaluate_formula(
        _compute_oracle_bound,
        lam=(lam, NON_NEGATIVE),
        sparsity=(sparsity, AT_LEAST_ONE),
        compatibility=(compatibility, NON_NEGATIVE),
        approximation_error=(approximation_error, NON_NEGATIVE),
    )


def _compute_lam(
    n: jax.Array, p: jax.Array, sigma: jax.Array, failure_probability: jax.Array
) -> jax.Array:
    return 1.5 * sigma * jnp.sqrt(2 * (jnp.log(p) - jnp.log(failure_probability)) / n)


def _compute_oracle_bound(
    lam: jax.Array, sparsity: jax.Array, compatibility: jax.Array, approximation_error: jax.Array
) -> jax.Array:
    bound = approximation_error + safe_divide(4 * lam**2 * sparsity, compatibility)
    return jnp.where(compatibility > 0, bound, jnp.inf)
