"""A Newton step on the support, which drops the blocks that it moves across zero."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.arithmetic import reduce_together
from hdjax._solvers.hessian import Hessian
from hdjax.penalties.internal import BlockNorm

_MAX_TRIALS = 12


class _LineSearch(NamedTuple):
    coef: jax.Array
    negative_gradient: jax.Array
    has_descended: jax.Array
    divisor: jax.Array  # of the next step to try
    trial_count: jax.Array


def take_newton_step(
    hessian: Hessian, penalty: BlockNorm, coef: jax.Array, negative_gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return coefficients with an objective no higher than at ``coef``, and their gradient.

    The full step is tried first, then shorter ones down to the first block's zero crossing, which
    for the Lasso always descends. On a singular support the step follows the null space.
    """
    mask = penalty.generalized_support(coef) & (hessian.diagonal > 0)
    rhs = negative_gradient - penalty.gradient(coef)
    direction = hessian.solve(penalty, coef, mask, rhs).solution
    inverse_breakpoints = penalty.get_inverse_breakpoints(coef, direction)
    (first_crossing,) = reduce_together(maxima=[inverse_breakpoints])

    def try_step(last: _LineSearch) -> _LineSearch:
        new = jnp.where(inverse_breakpoints >= last.divisor, 0, coef + direction / last.divisor)
        new_gradient = negative_gradient - hessian.hvp(new - coef)
        mean_gradient = penalty.secant_gradient(coef, new) - (negative_gradient + new_gradient) / 2
        has_descended = reduce_together([mean_gradient * (new - coef)])[0] < 0
        larger = 3 * last.divisor
        capped = jnp.where(
            last.trial_count < 3, jnp.minimum(larger, first_crossing), first_crossing
        )
        return _LineSearch(
            coef=jnp.where(has_descended, new, coef),
            negative_gradient=jnp.where(has_descended, new_gradient, negative_gradient),
            has_descended=has_descended,
            divisor=jnp.where(last.divisor < first_crossing, capped, larger),
            trial_count=last.trial_count + 1,
        )

    one = jnp.ones_like(first_crossing)
    last = lax.while_loop(
        lambda search: ~search.has_descended & (search.trial_count < _MAX_TRIALS),
        try_step,
        _LineSearch(coef, negative_gradient, jnp.bool_(False), one, jnp.int32(0)),
    )
    return last.coef, last.negative_gradient
