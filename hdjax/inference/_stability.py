"""Stability selection."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import (
    Data,
    as_flag,
    as_iteration_limit,
    as_key,
    as_sample,
    as_scalar,
    as_static_int,
)
from hdjax._core.results import with_summary_repr
from hdjax.inference._screen import (
    CONVERGENCE_HINT,
    as_selection_size,
    draw_half_splits,
    screen_columns,
)
from hdjax.inference._standardize import count_nonconstant_columns, standardize_columns
from hdjax.regression.internal import MAX_ITER


@with_summary_repr
class StabilityResult(NamedTuple):
    """The columns that the Lasso selects on most half-samples.

    Attributes:
        mask: Where ``frequency >= threshold``, shape ``(p,)``.
        frequency: The fraction of the half-samples on which each column was chosen.
        bound: ``n_selected**2 / ((2 * threshold - 1) * p)``, without constant columns in ``p``. It
            bounds the expected number of false selections if all null columns are equally likely
            to be chosen, and no likelier than by chance.
        n_iter: The most iterations used on one half-sample.
        converged: Whether every fit converged.
    """

    mask: jax.Array
    frequency: jax.Array
    bound: jax.Array
    n_iter: jax.Array
    converged: jax.Array


@track_columns
def stability_selection(
    key: jax.Array,
    X: Data,
    y: Data,
    *,
    n_selected: int | None = None,
    threshold: Data = 0.75,
    n_splits: int = 50,
    fit_intercept: bool = True,
    max_iter: int | jax.Array = MAX_ITER,
) -> StabilityResult:
    """Keep the columns that the Lasso chooses on most random halves of the rows.

    On each half the penalty is lowered until ``n_selected`` standardised columns are in the model,
    and the ``n_selected`` largest are chosen. ``frequency`` jumps, and has zero derivative.

    Args:
        key: A random key.
        X: Design, shape ``(n, p)``.
        y: Response, shape ``(n,)`` or ``(n, 1)``.
        n_selected: It should exceed the number of signals. The default, ``sqrt(p / 2)`` but at most
            ``n / 4``, keeps the bound within 1 at the default threshold, if ``p > 1``. Static.
        threshold: The fraction of halves that a column needs: above 1/2, and at most 1.
        n_splits: Both halves of each split are used. Static.
        fit_intercept: Fit an unpenalised constant. Static.
        max_iter: As in ``lasso``, for each half.

    Example:
        >>> data = np.random.default_rng(0).normal(size=(40, 13))
        >>> X, y = data[:, :12], 2 * data[:, 0] + data[:, 12]
        >>> stable = hdjax.stability_selection(jax.random.key(0), X, y)
        >>> np.flatnonzero(stable.mask).tolist(), round(float(stable.bound), 2)
        ([0], 0.67)
    """
    X, y, _ = as_sample(X, y)
    n, p = X.shape
    result, checks = _run_stability_selection(
        as_key(key),
        X,
        y,
        as_scalar("threshold", threshold, X.dtype),
        as_iteration_limit("max_iter", max_iter),
        as_selection_size(n_selected, min(math.isqrt(p // 2), n // 4), n, p, part_count=2),
        as_static_int("n_splits", n_splits),
        as_flag("fit_intercept", fit_intercept),
    )
    return check_result(result, checks, hint=CONVERGENCE_HINT)


@partial(jax.jit, static_argnames=("n_selected", "n_splits", "fit_intercept"))
def _run_stability_selection(
    key: jax.Array,
    X: jax.Array,
    y: jax.Array,
    threshold: jax.Array,
    max_iter: jax.Array,
    n_selected: int,
    n_splits: int,
    fit_intercept: bool,
) -> tuple[StabilityResult, Checks]:
    X, _, x_checks = standardize_columns("X", X, fit_intercept)
    y, _, y_checks = standardize_columns("y", y.reshape(-1), fit_intercept)
    in_range = {"threshold must be above 1/2 and at most 1": (threshold > 0.5) & (threshold <= 1)}
    checks = x_checks & y_checks & build_checks(in_range)
    threshold = replace_invalid_inputs(checks.ok, threshold, 1)
    max_iter = jnp.where(checks.ok, max_iter, 0)

    first, second = draw_half_splits(key, len(y), n_splits)
    subsets = jnp.concatenate([first, second[:, : first.shape[1]]])
    fits = jax.vmap(lambda rows: screen_columns(X, y, rows, n_selected, fit_intercept, max_iter))(
        subsets
    )
    counts = jnp.zeros_like(X[0]).at[fits.columns].add(fits.abs_coef > 0)
    # XLA would multiply by a rounded reciprocal, and move a frequency that equals threshold.
    frequency = counts / jax.lax.optimization_barrier(jnp.full_like(counts, len(subsets)))
    bound = n_selected**2 / ((2 * threshold - 1) * count_nonconstant_columns(X))
    result = StabilityResult(
        frequency >= threshold, frequency, bound, fits.n_iter.max(), fits.converged.all()
    )
    return mask_invalid_result(checks.ok, result), checks
