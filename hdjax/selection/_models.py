"""A family of fitted models, and the choice of one of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
    require_non_negative,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_scalar, as_static_int
from hdjax._core.results import predict_linear, with_summary_repr
from hdjax.selection._criteria import Complexity, Criterion, ScoreRule, as_score_rule


@with_summary_repr
class Selection(NamedTuple):
    """The model that a criterion chose from a family.

    Attributes:
        row: Its index in the family; the first, if several tie.
        scores: The criterion of every model, shape ``(M,)``.
        mask: Its columns, shape ``(p,)``.
        coef: Shape ``(p,)``.
        intercept: A scalar, or shape ``(1,)`` if ``y`` had shape ``(n, 1)``.
    """

    row: jax.Array
    scores: jax.Array
    mask: jax.Array
    coef: jax.Array
    intercept: jax.Array

    def predict(self, X: Data) -> jax.Array:
        """Predict the rows of ``X (..., m, p)``; its leading axes pair with a stack's first."""
        return predict_linear(self.coef, self.intercept, X)


@with_summary_repr
class Models(NamedTuple):
    """Least-squares fits on ``M`` sets of columns.

    Attributes:
        mask: The columns of each model, shape ``(M, p)``.
        coef: Shape ``(M, p)``. It is zero off the mask, and on a column that is linearly
            dependent on the others.
        intercept: Shape ``(M,)``, or ``(M, 1)`` if ``y`` had shape ``(n, 1)``.
        rss: Residual sums of squares, shape ``(M,)``.
        dimension: Ranks, the intercept included, shape ``(M,)``.
        size: The number of columns, or of groups, in each model, shape ``(M,)``.
        n_rows: The number of observations.
        n_items: The number of columns, or of groups, to choose from.
    """

    mask: jax.Array
    coef: jax.Array
    intercept: jax.Array
    rss: jax.Array
    dimension: jax.Array
    size: jax.Array
    n_rows: jax.Array
    n_items: jax.Array

    def predict(self, X: Data) -> jax.Array:
        """Each model's predictions for the rows of ``X (..., m, p)``, shape ``(..., M, m)``."""
        return predict_linear(self.coef, self.intercept, X)

    @track_columns
    def select(self, criterion: Criterion | None = None, *, sigma: Data = None) -> Selection:
        """The model with the least score, in this family or in each of a stack.

        The choice jumps with the data, and the gradient of a simulated risk misses the jumps.

        Args:
            criterion: From ``hdjax.selection``; by default ``penalised()``.
            sigma: The noise's standard deviation, if it is known: see ``Criterion``.
        """
        return check_result(*_select_models(self, as_score_rule(criterion, sigma, self.rss.dtype)))


def as_max_size(max_size: int, n_items: int, item_name: str = "columns") -> int:
    max_size = as_static_int("max_size", max_size)
    if max_size > n_items:
        raise ValueError(f"max_size must be at most the {n_items} {item_name}, got {max_size}")
    return max_size


@with_summary_repr
class Oracle(NamedTuple):
    """The exact risks ``E |fitted - signal|^2`` of a family of projection estimators.

    Attributes:
        row: The index of the oracle, the model of least risk.
        risk: Its risk.
        risks: The risk of every model, shape ``(M,)``.
    """

    row: jax.Array
    risk: jax.Array
    risks: jax.Array


def oracle(models: Models, sigma: Data) -> Oracle:
    """The exact risks ``|signal - projected signal|^2 + sigma**2 * dimension``, and the least.

    Args:
        models: A family fitted to the noiseless signal in place of ``y``. If ``best_subset``
            fitted it, the oracle is that of all subsets up to ``max_size``.
        sigma: The noise's standard deviation.

    Example:
        >>> models = hdjax.orthogonal_subset(jnp.eye(4), [3.0, 0.0, -2.0, 0.5], 4)
        >>> best = hdjax.selection.oracle(models, 1.0)
        >>> best.risks.tolist(), int(best.row)
        ([13.25, 5.25, 2.25, 3.0, 4.0], 2)
    """
    if not isinstance(models, Models):
        raise TypeError(
            f"models must come from projection or a search, got {type(models).__name__}"
        )
    sigma = as_scalar("sigma", sigma, models.rss.dtype)
    return check_result(*_compute_oracle(models.rss, models.dimension, sigma))


@jax.jit
def _compute_oracle(
    rss: jax.Array, dimension: jax.Array, sigma: jax.Array
) -> tuple[Oracle, Checks]:
    checks = build_checks(require_non_negative(sigma=sigma))
    ok = checks.ok & ~jnp.isnan(rss).any(-1, keepdims=True)
    risks = replace_invalid_inputs(ok, rss) + replace_invalid_inputs(ok, sigma) ** 2 * dimension
    return Oracle(
        risks.argmin(-1),
        mask_invalid_result(ok[..., 0], risks.min(-1)),
        mask_invalid_result(ok, risks),
    ), checks


@jax.jit
def _select_models(models: Models, rule: ScoreRule) -> tuple[Selection, Checks]:
    def select_in_family(models: Models) -> tuple[Selection, Checks]:
        is_valid = ~jnp.isnan(models.rss).any()
        models = replace_invalid_inputs(is_valid, models)
        complexity = Complexity.from_counts(
            models.dimension, models.size, models.n_rows, models.n_items, models.rss.dtype
        )
        scores, checks = rule.compute_scores(models.rss, complexity)
        row = scores.argmin()
        selection = Selection(
            row, scores, models.mask[row], models.coef[row], models.intercept[row]
        )
        return mask_invalid_result(is_valid & checks.ok, selection), checks

    select_in_stack: Any = select_in_family
    for _ in models.n_rows.shape:
        select_in_stack = jax.vmap(select_in_stack)
    return select_in_stack(models)
