"""The linear solve behind the derivative of ``x - prox(x - step * gradient(x))``."""

import jax
import jax.numpy as jnp

from hdjax._backends import get_backend
from hdjax._backends.types import CAPACITY_MULTIPLE
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.indexing import round_up, take_rows
from hdjax._solvers.splitting.convergence import estimate_curvature
from hdjax._solvers.splitting.datafit import GeneralDatafit
from hdjax._solvers.splitting.linear_system import ProxSystem
from hdjax.penalties.internal import Splitting


def compute_step(datafit: GeneralDatafit, penalty: Splitting, x: jax.Array) -> jax.Array:
    """Return step sizes for which the fixed-point condition is well scaled at ``x``."""
    row_curvature = datafit.estimate_row_curvature(datafit.predict(x))
    return 1 / penalty.get_metric(estimate_curvature(datafit, penalty, row_curvature))


def solve_fixed_point_tangent(
    datafit: GeneralDatafit,
    penalty: Splitting,
    x: jax.Array,
    step: jax.Array,
    rhs: jax.Array,
    *,
    transposed: bool,
) -> jax.Array:
    """Invert the Jacobian ``I - J S`` or its transpose, where ``S`` is the gradient step's."""
    point = datafit.evaluate(x, datafit.predict(x))
    prox_input = x - step * penalty.add_smooth_gradient(x, point.gradient)
    output, prox_jvp = jax.linearize(lambda values: penalty.prox(values, step), prox_input)
    is_free = (output != 0).any(1, keepdims=True) | (penalty.threshold == 0)
    support = (is_free & penalty.is_variable)[:, 0]
    capacity = round_up(len(x), CAPACITY_MULTIPLE)
    model = datafit.restrict_to_columns(point.predictor, point.row_curvature, capacity, support)
    position = jnp.cumsum(support, dtype=jnp.int32) - support
    row_hvp = datafit.linearize_gradient(point.predictor)

    def multiply_on_support(direction: jax.Array) -> jax.Array:
        product = model.hvp(take_rows(direction, model.indices))
        return jnp.where(support[:, None], take_rows(product, position), 0)

    def apply_step_jacobian(direction: jax.Array) -> jax.Array:
        hvp = penalty.add_smooth_hvp(
            x, lambda vector: datafit.apply_transpose(row_hvp(datafit.predict(vector)))
        )
        return direction - step * hvp(direction)

    curvature = estimate_curvature(datafit, penalty, point.row_curvature)
    system = ProxSystem(prox_jvp, penalty.add_smooth_hvp(x, multiply_on_support), step, curvature)
    values, eps = step * rhs if transposed else apply_step_jacobian(rhs), get_epsilon(x)
    max_steps = 200 + 10 * x.shape[1] * support.sum(dtype=jnp.int32)
    solution = get_backend().compile_as_single_call(
        lambda: prox_jvp(system.solve(values, max(eps**0.75, 8 * eps), max_steps, is_descent=False))
    )
    return rhs + (apply_step_jacobian(solution) / step if transposed else solution)
