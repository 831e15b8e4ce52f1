"""Forward selection and the forward-backward search."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.failure import Checks, check_result, mask_invalid_result, replace_invalid_inputs
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_flag, as_iteration_limit, as_sample
from hdjax._core.results import predict_linear, with_summary_repr
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.control_flow import select_tree
from hdjax._numerics.indexing import set_at
from hdjax.selection._criteria import (
    Complexity,
    Criterion,
    ScoreRule,
    as_score_rule,
    compute_max_size,
)
from hdjax.selection._fits import (
    CenteredFits,
    FitOptions,
    Fits,
    build_fit_options,
    build_models,
    get_fit,
    unscale_fits,
)
from hdjax.selection._models import Models, as_max_size
from hdjax.selection._span import UnitColumns, center_response, update_span
from hdjax.selection._steps import (
    CandidateStats,
    StepwiseModel,
    add_best_column,
    build_empty_model,
    compute_removal_losses,
    find_best_addition,
    find_best_removal,
)

type ScoreFunction = Callable[[jax.Array, jax.Array], jax.Array]  # of an RSS and a size


@with_summary_repr
class GreedyResult(NamedTuple):
    """A model that no single addition or removal improves.

    Attributes:
        mask: Its columns, shape ``(p,)``.
        coef: Least squares on them, shape ``(p,)``.
        intercept: A scalar, or shape ``(1,)`` if ``y`` had shape ``(n, 1)``.
        rss: The residual sum of squares.
        score: The criterion.
        n_iter: The number of iterations. Each adds or removes a column, and the last finds no move.
        converged: Whether the model is a local minimum among those of at most ``max_size`` columns.
    """

    mask: jax.Array
    coef: jax.Array
    intercept: jax.Array
    rss: jax.Array
    score: jax.Array
    n_iter: jax.Array
    converged: jax.Array

    def predict(self, X: Data) -> jax.Array:
        """Predict the rows of ``X (..., m, p)``; its leading axes pair with a stack's first."""
        return predict_linear(self.coef, self.intercept, X)


@track_columns
def forward_selection(X: Data, y: Data, max_size: int, *, fit_intercept: bool = True) -> Models:
    """Nested models of 0 to ``max_size`` columns, each adding the one that lowers the RSS most.

    A step costs one pass over ``X``. Differentiable in ``X`` and ``y`` at fixed subsets; these
    jump, and the gradient of a simulated risk misses the jumps.

    Args:
        X: Design, shape ``(n, p)``.
        y: Response, shape ``(n,)`` or ``(n, 1)``.
        max_size: The number of steps, at most ``p``. Static.
        fit_intercept: Put a constant in every model. Static.

    Example:
        >>> X, y = jnp.eye(4), [1.0, -4.0, 6.0, 0.0]
        >>> fits = hdjax.forward_selection(X, y, 3, fit_intercept=False)
        >>> fits.select(hdjax.selection.aic(), sigma=1.0).mask.tolist()
        [False, True, True, False]
    """
    X, y, _ = as_sample(X, y)
    max_size = as_max_size(max_size, X.shape[1])
    options = build_fit_options(X, as_flag("fit_intercept", fit_intercept), max_size)
    return check_result(*fit_forward_models(options, max_size, X, y))


@track_columns
def forward_backward(
    X: Data,
    y: Data,
    *,
    criterion: Criterion | None = None,
    sigma: Data = None,
    max_size: int | None = None,
    fit_intercept: bool = True,
    max_iter: int | jax.Array = 10_000,
) -> GreedyResult:
    """Make the one addition or removal that lowers the criterion most, until none does.

    The result is a local minimum only. With ``sigma`` the search starts from the empty model.
    Without it, signals not yet in the model inflate the noise estimate and would stop the search
    early, so it starts from the best model of ``forward_selection``. If ``p >= n`` no step of that
    path can be pruned, so it runs to the largest size that the criterion allows, or to
    ``max_size``. If the result has over half the columns, a second search starts from its
    significant ones. Differentiable at a fixed subset; that jumps, and the gradient of a simulated
    risk misses the jumps.

    Args:
        X: Design, shape ``(n, p)``.
        y: Response, shape ``(n,)`` or ``(n, 1)``.
        criterion: From ``hdjax.selection``; by default ``penalised()``. A ``log_prior`` has one
            entry for each size from 0 to ``max_size``.
        sigma: The noise's standard deviation, if it is known.
        max_size: The maximum number of columns in the model; by default ``p``. Static.
        fit_intercept: Put a constant in every model. Static.
        max_iter: The maximum number of iterations.

    Example:
        >>> X, y = jnp.eye(4), [1.0, -4.0, 6.0, 0.0]
        >>> hdjax.forward_backward(X, y, sigma=1.0, fit_intercept=False).coef.round().tolist()
        [0.0, -4.0, 6.0, 0.0]
    """
    X, y, _ = as_sample(X, y)
    max_size = X.shape[1] if max_size is None else as_max_size(max_size, X.shape[1])
    rule, max_iter = (
        as_score_rule(criterion, sigma, X.dtype),
        as_iteration_limit("max_iter", max_iter),
    )
    fit_intercept = as_flag("fit_intercept", fit_intercept)
    return check_result(*_fit_forward_backward(fit_intercept, max_size, X, y, rule, max_iter))


@partial(jax.jit, static_argnums=(0, 1))
def fit_forward_models(
    options: FitOptions, max_size: int, X: jax.Array, y: jax.Array
) -> tuple[Models, Checks]:
    def fit_path(columns: UnitColumns, y: jax.Array) -> tuple[CenteredFits, Checks]:
        response = center_response(columns, y)

        def add_column(model: StepwiseModel, _: None) -> tuple[StepwiseModel, Fits]:
            model = add_best_column(columns, model)
            return model, get_fit(model.span, model.mask)

        initial = build_empty_model(columns, response.centered, options.capacity)
        empty_fit = get_fit(initial.span, initial.mask)
        _, fits = lax.scan(add_column, initial, length=max_size)
        fits = jax.tree.map(
            lambda first, rest: jnp.concatenate([first[None], rest]), empty_fit, fits
        )
        return unscale_fits(columns, response, fits), response.checks

    solution, checks = per_problem(fit_path, options.prepare_columns)(X, y)
    sizes = jnp.arange(max_size + 1)
    return build_models(options, X, y, solution, checks.ok, sizes, X.shape[1]), checks


class _LocalMinimum(NamedTuple):
    fits: Fits
    n_iter: jax.Array
    converged: jax.Array


class _RestartState(NamedTuple):
    """The state after a forward path and the descent from its best model."""

    best: _LocalMinimum
    score: jax.Array
    excluded_mask: jax.Array  # the columns that the next path skips
    is_first: jax.Array
    should_continue: jax.Array


class _DescentState(NamedTuple):
    model: StepwiseModel
    n_iter: jax.Array
    converged: jax.Array


@partial(jax.jit, static_argnums=(0, 1))
def _fit_forward_backward(
    fit_intercept: bool,
    max_size: int,
    X: jax.Array,
    y: jax.Array,
    rule: ScoreRule,
    max_iter: jax.Array,
) -> tuple[GreedyResult, Checks]:
    n, p = X.shape
    complexity = Complexity.from_max_size(max_size, fit_intercept, n, p)
    penalties, rule_checks = rule.compute_penalties(complexity, X.dtype)
    if rule.sigma is None:
        max_size = min(max_size, compute_max_size(n, p, fit_intercept))
    options = build_fit_options(X, fit_intercept, max_size)

    def prepare_design(X: jax.Array, problem_count: int) -> tuple[UnitColumns, jax.Array | None]:
        columns = options.prepare_columns(X, problem_count)
        return columns, _factor_shifted_gram(columns) if rule.sigma is None and p < n else None

    search = per_problem(partial(_search_stepwise, options), prepare_design)
    solution, (n_iter, converged, null_rss), checks = search(
        X, y, rule, penalties[: options.capacity + 1], jnp.where(rule_checks.ok, max_iter, 0)
    )
    checks &= rule_checks
    size = solution.fits.mask.sum(1)
    models = build_models(options, X, y, solution, checks.ok, size, p)
    rss = replace_invalid_inputs(checks.ok, models.rss[0], 1)
    score = rule.compute_deviance(rss, null_rss, n, checks.ok) + penalties[size[0]]
    fit = models.mask[0], models.coef[0], models.intercept[0], models.rss[0]
    return mask_invalid_result(checks.ok, GreedyResult(*fit, score, n_iter, converged)), checks


def _search_stepwise(
    options: FitOptions,
    prepared: tuple[UnitColumns, jax.Array | None],
    y: jax.Array,
    rule: ScoreRule,
    penalties: jax.Array,
    max_iter: jax.Array,
) -> tuple[CenteredFits, tuple[jax.Array, ...], Checks]:
    columns, factor = prepared
    response = center_response(columns, y)
    null_rss, p = matmul(response.centered, response.centered), len(columns.rank_tol)

    def compute_score(rss: jax.Array, size: jax.Array) -> jax.Array:
        return rule.compute_deviance(rss, null_rss, len(y), jnp.bool_(True)) + penalties[size]

    def run_search(state: _RestartState) -> _RestartState:
        model = build_empty_model(columns, response.centered, options.capacity)
        if rule.sigma is None:
            min_rss = _compute_rss_lower_bound(factor, model)
            model = model._replace(mask=state.excluded_mask)
            model = _find_best_forward_model(columns, model, compute_score, min_rss)
        model, n_iter, converged = _descend_to_local_minimum(
            columns, model, compute_score, jnp.where(response.checks.ok, max_iter, 0)
        )
        span = model.span
        result = _LocalMinimum(get_fit(span, model.mask), n_iter, converged)
        score = compute_score(span.rss, span.rank)
        # The number of models decreases above p / 2 columns, so a removal may raise the penalty.
        losses = compute_removal_losses(span)[0][span.basis_index]
        excluded_mask = ~span.is_member | (
            losses < 2 * math.log(p) * span.rss / (len(y) - span.rank)
        )
        should_restart = state.is_first & (2 * span.rank > p) & converged
        best = select_tree(state.is_first | (score < state.score), result, state.best)
        return _RestartState(best, score, excluded_mask, jnp.bool_(False), should_restart)

    empty_mask = jnp.zeros(p, bool)
    empty_fit = Fits(empty_mask, empty_mask, 0 * columns.rank_tol, null_rss)
    placeholder = _LocalMinimum(empty_fit, jnp.int32(0), jnp.bool_(False))
    initial = _RestartState(placeholder, null_rss, empty_mask, jnp.bool_(True), jnp.bool_(True))
    if rule.sigma is None and 2 * options.capacity > p:
        final = lax.while_loop(lambda state: state.should_continue, run_search, initial)
    else:
        final = run_search(initial)
    fits, n_iter, converged = final.best
    solution = unscale_fits(columns, response, jax.tree.map(lambda x: x[None], fits))
    return solution, (n_iter, converged, null_rss), response.checks


def _descend_to_local_minimum(
    columns: UnitColumns, initial: StepwiseModel, compute_score: ScoreFunction, max_iter: jax.Array
) -> _DescentState:
    def apply_best_move(state: _DescentState) -> _DescentState:
        model = state.model
        span, size, n = model.span, model.span.rank, model.span.sample_count
        removal, addition = find_best_removal(span), find_best_addition(columns, model)
        rss, residual = span.rss, addition.residual[:n]
        addition_score = jnp.where(
            addition.is_independent, compute_score(matmul(residual, residual), size + 1), jnp.inf
        )
        removal_score = jnp.where(
            size > 0, compute_score(rss + removal.coordinate**2, size - 1), jnp.inf
        )
        score = compute_score(rss, size)
        best_score = jnp.minimum(addition_score, removal_score)
        # The margin prevents cycles caused by roundoff.
        should_move = best_score < score - 16 * get_epsilon(score) * jnp.abs(score)
        # A prior may exclude the smallest sizes.
        should_move |= (score == jnp.inf) & addition.is_independent
        is_addition = addition_score <= removal_score
        column = jnp.where(is_addition, addition.column, removal.column)
        mask = jnp.where(should_move, set_at(model.mask, column, is_addition), model.mask)
        direction, sign, change = select_tree(
            is_addition,
            (addition.vector[:n], -1, -addition.coordinate),
            (removal.direction, 1, removal.coordinate),
        )
        candidates = model.candidates.update(columns, direction, sign, change)
        span = get_backend().compile_as_single_call(lambda: update_span(columns, span, mask))
        return _DescentState(StepwiseModel(span, mask, candidates), state.n_iter + 1, ~should_move)

    return lax.while_loop(
        lambda state: ~state.converged & (state.n_iter < max_iter),
        apply_best_move,
        _DescentState(initial, jnp.int32(0), jnp.bool_(False)),
    )


def _get_gram_roundoff_bound(matrix: jax.Array, n: int) -> float:
    """Return a bound on the norm of the roundoff error in the Gram matrix of unit columns."""
    return 16 * get_epsilon(matrix) * (len(matrix) + n**0.5)


def _factor_shifted_gram(columns: UnitColumns) -> jax.Array:
    """Return the Cholesky factor of the Gram matrix shifted down by its roundoff bound, or NaN."""
    gram = columns.design.gram_block(None)
    diagonal = 1 - _get_gram_roundoff_bound(gram, columns.design.shape[0])
    shifted = jnp.where(jnp.eye(len(gram), dtype=bool), diagonal, gram)
    return lax.linalg.cholesky(shifted.T, symmetrize_input=False)


def _compute_rss_lower_bound(factor: jax.Array | None, empty_model: StepwiseModel) -> jax.Array:
    """Return a lower bound on the RSS of any model."""
    null_rss = empty_model.span.rss
    if factor is None:
        return jnp.zeros_like(null_rss)
    fitted = solve_triangular(factor, empty_model.candidates.correlation, lower=True)
    roundoff_bound = _get_gram_roundoff_bound(factor, empty_model.span.sample_count)
    bound = (1 - roundoff_bound) * null_rss - matmul(fitted, fitted)
    return jnp.where(bound > 0, bound, 0)


class _Checkpoint(NamedTuple):
    """The data needed to restore a model on the forward path."""

    rank: jax.Array
    score: jax.Array
    candidates: CandidateStats


class _ForwardState(NamedTuple):
    model: StepwiseModel
    step_count: jax.Array
    best: _Checkpoint


def _find_best_forward_model(
    columns: UnitColumns, initial: StepwiseModel, compute_score: ScoreFunction, min_rss: jax.Array
) -> StepwiseModel:
    """Return the model of least score on the forward path.

    Columns with no marginal effect can have a large joint effect, after any number of steps without
    improvement. So the path stops early only if ``min_rss`` rules out every larger model.
    """
    capacity = initial.span.capacity
    sizes = jnp.arange(capacity + 1, dtype=jnp.int32)
    score_bounds = compute_score(min_rss, sizes)

    def build_checkpoint(model: StepwiseModel) -> _Checkpoint:
        span = model.span
        return _Checkpoint(span.rank, compute_score(span.rss, span.rank), model.candidates)

    def should_continue(state: _ForwardState) -> jax.Array:
        may_improve = (sizes > state.model.span.rank) & (score_bounds < state.best.score)
        return (state.step_count < capacity) & may_improve.any() & ~state.model.mask.all()

    def add_column(state: _ForwardState) -> _ForwardState:
        model = add_best_column(columns, state.model)
        checkpoint = build_checkpoint(model)
        is_better = (checkpoint.score < state.best.score) | (state.best.score == jnp.inf)
        return _ForwardState(
            model, state.step_count + 1, select_tree(is_better, checkpoint, state.best)
        )

    state = _ForwardState(initial, jnp.int32(0), build_checkpoint(initial))
    model, _, best = lax.while_loop(should_continue, add_column, state)
    span = model.span.truncate(best.rank)
    return StepwiseModel(span, span.is_member, best.candidates)
