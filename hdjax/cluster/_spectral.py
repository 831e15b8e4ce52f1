"""Spectral clustering on the Gram matrix."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul, per_problem
from hdjax._core.failure import Checks, check_result
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_flag, as_float, as_key, as_static_int
from hdjax._core.results import with_summary_repr
from hdjax._core.samples import build_indicators
from hdjax._numerics.arithmetic import safe_divide
from hdjax.cluster._kmeans import N_INIT, cluster_features
from hdjax.cluster._lloyd import check_cluster_count
from hdjax.cluster._result import finalize_result, predict_nearest
from hdjax.cluster._seeding import draw_uniforms
from hdjax.spectral.internal import MAX_RELATIVE_ERROR, compute_embedding


@with_summary_repr
class SpectralResult(NamedTuple):
    """A partition, with ``labels``, ``centers`` and ``inertia`` as in ``KMeansResult``.

    Attributes:
        embedding: The coordinates that were clustered: ``k - 1`` columns, or ``k`` if not centred.
        n_iter: The number of passes of k-means over the embedding.
        converged: Whether both the eigensolver and k-means have converged, and with ``hollow``
            whether the embedding's rounding error is far below the distances between clusters.
    """

    labels: jax.Array
    centers: jax.Array
    inertia: jax.Array
    embedding: jax.Array
    n_iter: jax.Array
    converged: jax.Array

    def predict(self, X: Data) -> jax.Array:
        """Return the nearest centre to each row of ``X (..., m, p)``."""
        return predict_nearest(self.centers, None, X)


@track_columns
def spectral_clustering(
    key: jax.Array,
    X: Data,
    k: int,
    *,
    hollow: bool = False,
    center: bool = True,
    n_init: int = N_INIT,
) -> SpectralResult:
    """Run ``kmeans`` on the leading eigenvectors of ``X @ X.T``, times ``sqrt(eigenvalue)``.

    The embedding is differentiable in ``X``, and so are centres and inertia with the partition held
    fixed: the gradient of a simulated risk omits the discontinuities.

    Args:
        key: A random key.
        X: Points, shape ``(n, p)``.
        k: The number of clusters, at least 2. Static.
        hollow: Set the diagonal of the Gram matrix to zero. Do so if points differ in noise and
            ``p`` is large. Static.
        center: Subtract the mean point, which leaves ``k - 1`` directions to find. Static.
        n_init: The number of runs of k-means. Static.

    Example:
        >>> truth = np.arange(20) % 2
        >>> X = np.random.default_rng(0).normal(size=(20, 2000)) + 0.4 * truth[:, None]
        >>> bool((hdjax.spectral_clustering(jax.random.key(0), X, 2).labels == truth).all())
        True
    """
    X, k = as_float("X", X, shape=("n", "p")), as_static_int("k", k, 2)
    check_cluster_count(k, X)
    options = as_flag("hollow", hollow), as_flag("center", center), as_static_int("n_init", n_init)
    hint = "rounding error hides an eigenvalue or a gap, so use float64, another k or no outliers"
    fit, checks = _fit_spectral_clustering(as_key(key), X, k, *options)
    return check_result(fit, checks, hint=hint)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _fit_spectral_clustering(
    key: jax.Array, X: jax.Array, k: int, hollow: bool, center: bool, n_init: int
) -> tuple[SpectralResult, Checks]:
    embedding, checks = compute_embedding(X, k - center, hollow=hollow, center=center)
    fit = per_problem(cluster_features)(X, embedding.coordinates, draw_uniforms(key, n_init, k))
    converged = embedding.converged & fit.converged
    if embedding.error is not None:
        separation = _compute_min_separation(embedding.coordinates, fit.labels, k)
        converged &= embedding.error <= MAX_RELATIVE_ERROR * separation
    result = SpectralResult(
        fit.labels,
        fit.centers,
        fit.inertia,
        embedding.coordinates,
        fit.n_iter,
        converged,
    )
    return finalize_result(result, X, None, checks.ok), checks


def _compute_min_separation(points: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    """Return the least distance between the means of two non-empty clusters."""
    indicators = build_indicators(labels, k, jnp.ones_like(points[:, 0]))
    sizes = indicators.sum(1, keepdims=True)
    means = safe_divide(matmul(indicators, lax.stop_gradient(points)), sizes)
    distances = jnp.linalg.norm(means - means[:, None], axis=-1)
    return jnp.where(jnp.triu(sizes * sizes.T, 1) > 0, distances, jnp.inf).min()
