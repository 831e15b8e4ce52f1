"""Lower bounds from the divergence between hypotheses."""

import math

import jax
import jax.numpy as jnp

from hdjax._core.inputs import Data, as_array, check_shape
from hdjax.theory._formula import FINITE, NON_NEGATIVE, POSITIVE, Domain, evaluate_formula

_LOG_COUNT = Domain("finite and at least log(2)", math.log(2) - 1e-6, includes_low=True)


def gaussian_kl(f: Data, g: Data, sigma: Data) -> jax.Array:
    """The Kullback-Leibler divergence ``|f - g|^2 / (2 sigma**2)`` of two Gaussians. Exact.

    Args:
        f: The first mean, along the last axis.
        g: The second mean, which broadcasts with ``f``.
        sigma: The standard deviation of every coordinate, a scalar.

    Example:
        >>> hdjax.theory.gaussian_kl([[3.0, 4.0], [0.0, 1.0]], 0.0, 1.0).tolist()
        [12.5, 0.5]
    """
    check_shape("sigma", as_array("sigma", sigma), ())
    return evaluate_formula(
        _compute_gaussian_kl, f=(f, FINITE), g=(g, FINITE), sigma=(sigma, POSITIVE)
    )


def fano_error(mean_kl: Data, log_count: Data) -> jax.Array:
    """Fano's lower bound ``max(1 - (1 + mean_kl) / log_count, 0)`` on any decoder's mean error.

    Args:
        mean_kl: The mean divergence from each hypothesis to any one distribution.
        log_count: The logarithm of the number of hypotheses, of which there are at least two.

    Example:
        >>> float(hdjax.theory.fano_error(1.0, 8.0))
        0.75
    """
    return evaluate_formula(
        _compute_fano_error, mean_kl=(mean_kl, NON_NEGATIVE), log_count=(log_count, _LOG_COUNT)
    )


def fano_risk(mean_kl: Data, log_count: Data, separation: Data, *, power: Data = 2) -> jax.Array:
    """Fano's lower bound on any estimator's worst ``E distance**power`` over the hypotheses.

    It is ``(separation / 2)**power * fano_error(mean_kl, log_count)``, where ``separation`` is the
    least distance between two hypotheses.

    Example:
        >>> round(float(hdjax.theory.fano_risk(1.0, 8.0, 4.0)), 4)
        3.0
    """
    return evaluate_formula(
        _compute_fano_risk,
        mean_kl=(mean_kl, NON_NEGATIVE),
        log_count=(log_count, _LOG_COUNT),
        separation=(separation, NON_NEGATIVE),
        power=(power, POSITIVE),
    )


def _compute_gaussian_kl(f: jax.Array, g: jax.Array, sigma: jax.Array) -> jax.Array:
    return (jnp.atleast_1d((f - g) / sigma) ** 2).sum(-1) / 2


def _compute_fano_error(mean_kl: jax.Array, log_count: jax.Array) -> jax.Array:
    return jnp.maximum(1 - (1 + mean_kl) / log_count, 0)


def _compute_fano_risk(
    mean_kl: jax.Array, log_count: jax.Array, separation: jax.Array, power: jax.Array
) -> jax.Array:
    return (separation / 2) ** power * _compute_fano_error(mean_kl, log_count)
