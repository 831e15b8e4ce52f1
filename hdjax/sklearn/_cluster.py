"""k-means."""

from functools import partialmethod
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads

from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import warn_caller
from hdjax._core.inputs import Data, as_float, as_iteration_limit
from hdjax.cluster.internal import (
    MAX_ITER,
    KMeansResult,
    fit_lloyd,
    get_candidate_count,
    seed_centers,
)
from hdjax.sklearn._base import EstimatorBase, as_weight, fetch_result, preserve_dtype
from hdjax.sklearn._padding import pad, pad_design

_RANDOM_START_COUNT = 10  # what n_init="auto" means for starts that are not k-means++


class KMeans(EstimatorBase, cluster.KMeans):
    """scikit-learn's ``KMeans``, fitted by ``hdjax.lloyd`` from the same random starts.

    Every start runs to its fixed point, which meets any ``tol``.

    Example:
        >>> from hdjax.sklearn import KMeans
        >>> KMeans(2, random_state=0).fit([[0], [1], [10], [12]]).cluster_centers_.tolist()
        [[11.0], [0.5]]
    """

    __init__ = partialmethod(cluster.KMeans.__init__, tol=0.0, max_iter=MAX_ITER)
    _supported_values: ClassVar = {"algorithm": ("lloyd",), "verbose": (0,)}

    @name_invalid_columns
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Cluster the rows of ``X``."""
        self._check_parameters()
        original_X, X = X, self._check_data(X)
        (n, p), k, weight = X.shape, self.n_clusters, as_weight(sample_weight, X)
        if n < k:
            raise ValueError(f"n_samples={n} should be >= n_clusters={k}.")
        rng, padded = check_random_state(self.random_state), pad_design(X)
        points = padded, pad(weight, len(padded))
        max_iter = as_iteration_limit("max_iter", self.max_iter)

        def run_lloyd() -> KMeansResult:
            if isinstance(self.init, str) and self.init == "k-means++":
                start = seed_centers(*points, _draw_uniforms(rng, k).astype(X.dtype))
            else:
                start = pad(self._draw_initial_centers(X, weight, rng), k, padded.shape[1])
            if isinstance(self.init, str):  # the centres are rows of X, so the error must name X
                start = np.nan_to_num(np.asarray(start), posinf=0, neginf=0)
            return fetch_result(*fit_lloyd(*points, np.asarray(start), max_iter))

        with preserve_dtype(X):
            best = run_lloyd()
            for _ in range(1, self._count_starts()):
                fit = run_lloyd()
                if fit.inertia < best.inertia and not _is_same_partition(fit, best):
                    best = fit
        if best.n_occupied < k:
            message = f"Number of distinct clusters ({best.n_occupied}) is below n_clusters ({k})."
            warn_caller(message, ConvergenceWarning)

        self.cluster_centers_, self.n_iter_ = best.centers[:, :p].copy(), int(best.n_iter)
        self.labels_, self.inertia_ = best.labels[:n], float(best.inertia)
        self._n_features_out, self._n_threads = k, _openmp_effective_n_threads()
        if not best.converged:
            # As in scikit-learn, the labels follow the last centres, and there is no warning.
            self.labels_ = self.predict(original_X)
            self.inertia_ = -self.score(original_X, None, weight)
        return self

    def _count_starts(self) -> int:
        if not (isinstance(self.init, str) or callable(self.init)):
            if self.n_init not in ("auto", 1):
                message = f"init holds centres, so one start is made and not n_init={self.n_init}."
                warn_caller(message, RuntimeWarning)
            return 1
        if self.n_init == "auto":
            return 1 if self.init == "k-means++" else _RANDOM_START_COUNT
        return self.n_init

    def _draw_initial_centers(self, X: np.ndarray, weight: np.ndarray, rng: Any) -> np.ndarray:
        k, init = self.n_clusters, self.init
        if isinstance(init, str):
            return X[rng.choice(len(X), k, replace=False, p=weight / weight.sum())]
        centers = init(X, k, random_state=rng) if callable(init) else init
        return np.asarray(as_float("init", centers, X.dtype, (k, X.shape[1])))


def _draw_uniforms(rng: np.random.RandomState, k: int) -> np.ndarray:
    """Return the uniform variates for ``seed_centers``, drawn in scikit-learn's order."""
    count = get_candidate_count(k)
    return 1 - np.vstack([np.full(count, rng.uniform()), rng.uniform(size=(k - 1, count))])


def _is_same_partition(a: KMeansResult, b: KMeansResult) -> bool:
    label_map = np.zeros(len(a.centers), b.labels.dtype)
    label_map[a.labels] = b.labels
    return np.array_equal(label_map[a.labels], b.labels)
