"""The best subset of each size, exactly."""

import math
from decimal import Decimal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._backends import matmul, per_problem
from hdjax._core.failure import Checks, check_result, replace_invalid_inputs
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_flag, as_groups, as_sample, check_columns
from hdjax._numerics.arithmetic import safe_divide
from hdjax._operators import DenseOperator
from hdjax.selection._fits import (
    CenteredFits,
    FitOptions,
    build_fit_options,
    build_models,
    fit_masks,
    unscale_fits,
)
from hdjax.selection._greedy import fit_forward_models
from hdjax.selection._models import Models, as_max_size
from hdjax.selection._order import rank_items
from hdjax.selection._span import UnitColumns, center_response
from hdjax.selection._tree import search_subsets

MAX_MODELS = 2**30


@track_columns
def best_subset(
    X: Data, y: Data, max_size: int, *, groups: Data = None, fit_intercept: bool = True
) -> Models:
    """For each size from 0 to ``max_size``, the columns with the least residual sum of squares.

    The search is exact. It raises ``ValueError`` if it covers more than ``2**30`` models, which is
    every subset of 30 columns, or up to 4 of 400. Differentiable in ``X`` and ``y`` at fixed
    subsets; these jump, and the gradient of a simulated risk misses the jumps.

    Args:
        X: Design, shape ``(n, p)``.
        y: Response, shape ``(n,)`` or ``(n, 1)``.
        max_size: The maximum number of columns, or groups, in a model. Static.
        groups: One concrete label per column, to choose whole groups.
        fit_intercept: Put a constant in every model. Static.

    Example:
        >>> X, y = jnp.eye(4), [1.0, -4.0, 6.0, 0.0]
        >>> fits = hdjax.best_subset(X, y, 2, fit_intercept=False)
        >>> fits.rss.round().tolist(), fits.mask[2].tolist()
        ([53.0, 17.0, 1.0], [False, True, True, False])
    """
    check_columns(X=X, groups=groups)
    X, y, _ = as_sample(X, y)
    labels, n_items = (None, X.shape[1]) if groups is None else as_groups(groups, X.shape[1])
    max_size = as_max_size(max_size, n_items, "columns" if groups is None else "groups")
    _check_model_count(n_items, max_size, groups is not None)
    max_columns = (
        max_size if labels is None else int(np.sort(np.bincount(labels))[-max_size:].sum())
    )
    options = build_fit_options(X, as_flag("fit_intercept", fit_intercept), max_columns)
    if labels is None and max_size == 1:  # one greedy step is exact, and needs no factorisation
        return check_result(*fit_forward_models(options, max_size, X, y))
    return check_result(*_fit_best_subsets(options, max_size, n_items, X, y, labels))


def _check_model_count(n_items: int, max_size: int, has_groups: bool) -> None:
    model_count, binomial, max_allowed_size = 1, 1, 0
    for size in range(1, max_size + 1):
        binomial = binomial * (n_items - size + 1) // size
        model_count += binomial
        max_allowed_size += model_count <= MAX_MODELS
    if model_count > MAX_MODELS:
        group_hint = ", or hdjax.group_lasso_path for whole groups" if has_groups else ""
        raise ValueError(
            f"best_subset would search {Decimal(model_count):.3g} models, and its limit is "
            f"2**{math.log2(MAX_MODELS):.0f}. Lower max_size to {max_allowed_size}, or use the "
            f"greedy hdjax.forward_selection or hdjax.forward_backward{group_hint}"
        )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit_best_subsets(
    options: FitOptions,
    max_size: int,
    n_items: int,
    X: jax.Array,
    y: jax.Array,
    labels: jax.Array | None,
) -> tuple[Models, Checks]:
    search_and_fit = partial(_search_and_fit, options, max_size, n_items)
    solution, checks = per_problem(search_and_fit, options.prepare_columns)(X, y, labels)
    sizes = jnp.arange(max_size + 1)
    return build_models(options, X, y, solution, checks.ok, sizes, n_items), checks


def _search_and_fit(
    options: FitOptions,
    max_size: int,
    n_items: int,
    columns: UnitColumns,
    y: jax.Array,
    labels: jax.Array | None,
) -> tuple[CenteredFits, Checks]:
    response = center_response(columns, y)
    y_norm = jnp.sqrt(matmul(response.centered, response.centered))
    unit_columns = columns.subtract_mean(columns.design.gather_columns(None).T)
    augmented = jnp.column_stack([unit_columns, safe_divide(response.centered, y_norm)])
    augmented, rank_tol = replace_invalid_inputs(response.checks.ok, (augmented, columns.rank_tol))
    factor = jnp.linalg.qr(augmented, mode="r")

    item_index, offsets = rank_items(factor, labels, n_items)
    order = jnp.argsort(item_index)
    sorted_factor = jnp.linalg.qr(factor[:, jnp.append(order, len(order))], mode="r")
    masks = search_subsets(sorted_factor, rank_tol[order], offsets, max_size)[:, item_index]

    # The factor has the same inner products as the data, in at most p + 1 rows.
    ones = jnp.ones_like(rank_tol)
    design = DenseOperator(
        factor[:, :-1],
        weight=jnp.ones_like(factor[:, -1]),
        center=0 * ones,
        scale=ones,
        mean_squares=columns.design.gram_diagonal,
    )
    compressed = UnitColumns(design, jnp.zeros_like(factor[:, -1]), rank_tol)
    fits = fit_masks(compressed, y_norm * factor[:, -1], masks, options.capacity)
    return unscale_fits(columns, response, fits), response.checks
