"""Linear Gaussian structural equations."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    is_traced,
    mask_invalid_result,
    replace_invalid_inputs,
    require_finite,
    require_non_negative,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._core.inputs import (
    Data,
    as_array,
    as_float,
    as_key,
    as_scalar,
    as_static_int,
    check_columns,
    check_shape,
)
from hdjax._core.matrices import as_square
from hdjax._core.results import with_summary_repr
from hdjax._numerics.arithmetic import safe_divide
from hdjax.sem._dag import CYCLE_MESSAGE, build_moral_graph, sort_topologically, sort_traced_graph


@with_summary_repr
class LinearModel(NamedTuple):
    """``X = intercept + X @ weights + noise_sd * noise``. Create one with ``hdjax.sem.linear``.

    Every method but ``moral_graph`` is differentiable in the fields.
    """

    weights: jax.Array
    noise_sd: jax.Array
    intercept: jax.Array

    @track_columns
    def sample(self, key: jax.Array, n: int) -> jax.Array:
        """Draw ``n`` independent rows, shape ``(n, p)``. ``n`` is static."""
        return check_result(*_draw_sample(self, as_key(key), as_static_int("n", n)))

    @track_columns
    def intervene(self, node: int | jax.Array, value: Data) -> "LinearModel":
        """The model after ``do(X[node] = value)``, in which that variable is a constant."""
        node = as_array("node", node)
        if node.ndim or node.dtype.kind not in "iu":
            raise TypeError("node must be one integer; for several nodes, intervene again")
        return check_result(
            *_apply_intervention(self, node, as_scalar("value", value, self.weights.dtype))
        )

    @track_columns
    def mean(self) -> jax.Array:
        """The mean that the model implies, shape ``(p,)``."""
        return check_result(*_compute_mean(self))

    @track_columns
    def covariance(self) -> jax.Array:
        """The covariance that the model implies, shape ``(p, p)``."""
        return check_result(*_compute_covariance(self))

    def log_density(self, X: Data) -> jax.Array:
        """The log-density of each row of ``X (n, p)``, summed over nodes given their parents.

        A node without noise, such as one that was intervened on, adds no term.
        """
        X = as_float("X", X, self.weights.dtype, ("n", len(self.weights)))
        return check_result(*_compute_log_density(self, X))

    def moral_graph(self) -> jax.Array:
        """The adjacency of the undirected graph that contains the support of the precision."""
        return build_moral_graph(self.weights)


@track_columns
def linear(weights: Data, *, noise_sd: Data = 1.0, intercept: Data = 0.0) -> LinearModel:
    """The model in which each variable is a linear function of its parents plus Gaussian noise.

    Args:
        weights: Shape ``(p, p)``. ``weights[b, a]`` is the weight of the edge from ``b`` to ``a``.
            The nodes may be in any order. A cycle raises ``ValueError``.
        noise_sd: A scalar, or shape ``(p,)``.
        intercept: A scalar, or shape ``(p,)``.

    Example:
        >>> model = hdjax.sem.linear([[0.0, 2.0], [0.0, 0.0]])
        >>> model.covariance().tolist(), model.intervene(0, 3.0).mean().tolist()
        ([[1.0, 2.0], [2.0, 5.0]], [3.0, 6.0])
    """
    check_columns(weights=weights, noise_sd=noise_sd, intercept=intercept)
    weights = as_square("weights", weights)

    def as_node_parameter(name: str, value: Data) -> jax.Array:
        array = as_float(name, value, weights.dtype)
        check_shape(name, array, (len(weights),) if array.ndim else ())
        return array

    noise_sd = as_node_parameter("noise_sd", noise_sd)
    intercept = as_node_parameter("intercept", intercept)
    model, checks = _validate_model(LinearModel(weights, noise_sd, intercept))
    if not is_traced((weights, checks)) and not np.asarray(checks.passed).all():
        adjacency = np.abs(np.asarray(weights)) > 0  # to name a cycle, if there is one
        sort_topologically(
            {a: np.flatnonzero(column).tolist() for a, column in enumerate(adjacency.T)}
        )
    return check_result(model, checks)


def _sort_and_check(model: LinearModel) -> tuple[jax.Array, Checks]:
    """Return the nodes in topological order, and the checks on ``model``."""
    if model.weights.ndim != 2:
        raise ValueError("the model is batched; call the method under jax.vmap")
    conditions = require_finite(weights=model.weights, intercept=model.intercept)
    order, conditions[CYCLE_MESSAGE] = per_problem(sort_traced_graph)(model.weights != 0)
    return order, build_checks(conditions | require_non_negative(noise_sd=model.noise_sd))


def _solve_equations(weights: jax.Array, order: jax.Array, inputs: jax.Array) -> jax.Array:
    """Solve ``X = inputs + X @ weights`` by substitution in ``order``, so zeros stay exact."""

    def compute_residual(X: jax.Array, params: Any) -> jax.Array:
        weights, _, inputs = params
        return X - matmul(X, weights) - inputs

    def solve_system(rows: jax.Array, _: Any, params: Any, transpose: bool = False) -> jax.Array:
        return per_problem(partial(_solve_by_substitution, transpose))(*params[:2], rows)

    params, solve_transposed = (weights, order, inputs), partial(solve_system, transpose=True)
    X = solve_system(inputs, None, params)
    return attach_implicit_derivative(
        compute_residual, solve_system, X, params, solve_transposed=solve_transposed
    )


def _solve_by_substitution(
    transpose: bool, weights: jax.Array, order: jax.Array, rows: jax.Array
) -> jax.Array:
    system, rows = -weights[order[:, None], order], rows[:, order]
    solution = lax.linalg.triangular_solve(system, rows, transpose_a=transpose, unit_diagonal=True)
    return solution[:, jnp.argsort(order)]


@jax.jit
def _validate_model(model: LinearModel) -> tuple[LinearModel, Checks]:
    weights, *node_parameters = model
    model = LinearModel(
        weights, *(jnp.broadcast_to(field, len(weights)) for field in node_parameters)
    )
    _, checks = _sort_and_check(model)
    return mask_invalid_result(checks.ok, model), checks


@jax.jit
def _apply_intervention(
    model: LinearModel, node: jax.Array, value: jax.Array
) -> tuple[LinearModel, Checks]:
    p = len(model.weights)
    node_condition = {f"node must be from 0 to {p - 1}": (node >= 0) & (node < p)}
    checks = _sort_and_check(model)[1] & build_checks(node_condition | require_finite(value=value))
    is_target = jnp.arange(p) == node
    weights, noise_sd = (jnp.where(is_target, 0, field) for field in model[:2])
    intervened = LinearModel(weights, noise_sd, jnp.where(is_target, value, model.intercept))
    return mask_invalid_result(checks.ok, intervened), checks


@partial(jax.jit, static_argnums=2)
def _draw_sample(model: LinearModel, key: jax.Array, n: int) -> tuple[jax.Array, Checks]:
    order, checks = _sort_and_check(model)
    weights, noise_sd, intercept = replace_invalid_inputs(checks.ok, model)
    noise = jax.random.normal(key, (n, len(weights)), weights.dtype)
    if n <= 2 * len(weights):
        X = _solve_equations(weights, order, intercept + noise_sd * noise)
    else:  # many rows are cheaper as one product with the total effects
        effects = _solve_equations(weights, order, jnp.vstack([intercept, jnp.diag(noise_sd)]))
        X = effects[0] + matmul(noise, effects[1:])
    return mask_invalid_result(checks.ok, X), checks


@jax.jit
def _compute_mean(model: LinearModel) -> tuple[jax.Array, Checks]:
    order, checks = _sort_and_check(model)
    weights, _, intercept = replace_invalid_inputs(checks.ok, model)
    mean = _solve_equations(weights, order, intercept[None])[0]
    return mask_invalid_result(checks.ok, mean), checks


@jax.jit
def _compute_covariance(model: LinearModel) -> tuple[jax.Array, Checks]:
    order, checks = _sort_and_check(model)
    weights, noise_sd, _ = replace_invalid_inputs(checks.ok, model)
    effects = _solve_equations(weights, order, jnp.diag(noise_sd))
    return mask_invalid_result(checks.ok, get_backend().compute_gram(effects.T)), checks


@jax.jit
def _compute_log_density(model: LinearModel, X: jax.Array) -> tuple[jax.Array, Checks]:
    checks = _sort_and_check(model)[1] & build_checks(require_finite(X=X))
    (weights, noise_sd, intercept), X = replace_invalid_inputs(checks.ok, (model, X))
    noise = safe_divide(X - intercept - matmul(X, weights), noise_sd)
    constant = jnp.log(jnp.where(noise_sd > 0, math.sqrt(2 * math.pi) * noise_sd, 1)).sum()
    return mask_invalid_result(checks.ok, -(noise**2).sum(1) / 2 - constant), checks
