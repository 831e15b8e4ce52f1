"""The derivative of a few eigenpairs, without the rest of the spectrum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._core.pytrees import Closure
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.sharding import get_mesh_axes, mark_varying

type Eigenpairs = tuple[jax.Array, jax.Array]  # values (k,) and vectors (k, size)
_MAX_CG_ITER = 10_000


def attach_eigenpair_derivative(
    multiply: Callable[[Any, jax.Array], jax.Array],
    operator: Any,
    pairs: Eigenpairs,
    ok: jax.Array,
    *,
    by_modulus: bool = False,
) -> Eigenpairs:
    """Return the leading ``pairs`` of ``multiply(operator, rows)``, differentiable in ``operator``.

    The derivative has no rotation within the eigenspace of a repeated value. So it is finite, and
    correct for any function of that eigenspace.
    """

    def evaluate_eigen_equations(pairs: Eigenpairs, operator: Any) -> Eigenpairs:
        values, vectors = pairs
        return (1 - (vectors**2).sum(1)) / 2, multiply(operator, vectors) - values[
            :, None
        ] * vectors

    def solve_tangent(rhs: Eigenpairs, pairs: Eigenpairs, operator: Any) -> Eigenpairs:
        # A user's function was traced with the mesh axes that ``per_problem`` strips.
        axes = get_mesh_axes(pairs) if isinstance(operator, Closure) else frozenset()
        return per_problem(partial(_solve_jacobian, multiply, by_modulus, axes))(
            operator, pairs, rhs
        )

    return attach_implicit_derivative(
        evaluate_eigen_equations, solve_tangent, pairs, operator, ok=ok
    )


def _solve_jacobian(
    multiply: Any,
    by_modulus: bool,
    axes: frozenset[Any],
    operator: Any,
    pairs: Eigenpairs,
    rhs: Eigenpairs,
) -> Eigenpairs:
    operator, (values, vectors), (norm_rhs, vector_rhs) = mark_varying((operator, pairs, rhs), axes)
    eps, moduli = get_epsilon(values), jnp.abs(values)
    max_iter = min(100 + 4 * vectors.size, _MAX_CG_ITER)

    coordinates = matmul(vector_rhs, vectors.T)
    gaps = values - values[:, None]
    is_tied = jnp.abs(gaps) <= 256 * eps * jnp.maximum(moduli, moduli[:, None])
    rotation = safe_divide(coordinates, jnp.where(is_tied, 0, gaps)) - jnp.diag(norm_rhs)

    project_out = partial(get_backend().project_out, vectors)

    def solve_in_complement(value: jax.Array, rhs: jax.Array) -> jax.Array:
        # In the orthogonal complement every value is smaller, so the system is positive definite.
        scale = safe_divide(1, value if by_modulus else jnp.abs(value))

        def multiply_shifted(row: jax.Array) -> jax.Array:
            return scale * (
                value * row - project_out(multiply(operator, project_out(row)[None])[0])
            )

        # cg casts its constants to varying twice under shard_map, unless they vary already.
        tol, atol = jnp.full_like(value, eps**0.75), jnp.zeros_like(value)
        return cg(multiply_shifted, -scale * rhs, tol=tol, atol=atol, maxiter=max_iter)[0]

    complement = jax.vmap(solve_in_complement)(values, project_out(vector_rhs))
    # The system is singular only if values k and k + 1 tie, where no derivative exists.
    complement = jnp.where(jnp.isfinite(complement), complement, 0)
    return -jnp.diagonal(coordinates), matmul(rotation, vectors) + complement
