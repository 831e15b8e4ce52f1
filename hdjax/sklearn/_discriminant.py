"""Linear and quadratic discriminant analysis."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn import discriminant_analysis
from sklearn.utils.multiclass import check_classification_targets

from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import warn_caller
from hdjax._core.inputs import Data, as_float
from hdjax.discriminant.internal import PaddedSample, decompose_classes, decompose_pooled
from hdjax.sklearn._base import EstimatorBase, fetch_result
from hdjax.sklearn._padding import pad, pad_design

_CLASS_COUNT_MULTIPLE = 8


class _DiscriminantBase(EstimatorBase):
    _supported_values: ClassVar = {"covariance_estimator": (None,)}

    def _prepare_sample(self, X: Data, y: Data) -> tuple[PaddedSample, np.ndarray, np.dtype]:
        """Set ``classes_`` and ``priors_``, and return the sample, class sizes and dtype."""
        self._check_parameters()
        if self.solver == "svd" and self.shrinkage is not None:
            raise NotImplementedError("shrinkage is not supported with solver='svd'; use 'eigen'")
        X, y = self._check_data(X, y, ensure_min_samples=2)
        if y.dtype.kind not in "biuU":  # these are always labels, and the check is slow
            check_classification_targets(y)
        self.classes_, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
        k = len(counts)
        priors = counts / len(X) if self.priors is None else self.priors
        self.priors_ = np.array(as_float("priors", priors, np.float64, (k,)))
        # Squaring float32 data would lose the directions that tol is meant to keep.
        padded = pad_design(X.astype(np.float64, copy=False))
        sample = PaddedSample(
            padded,
            pad(labels.astype(np.int32), len(padded), fill=k),
            pad(self.priors_, (k // _CLASS_COUNT_MULTIPLE + 1) * _CLASS_COUNT_MULTIPLE),
            np.array([X.shape[1], k], np.int32),
            None if self.shrinkage == "auto" else np.float64(self.shrinkage or 0),
        )
        return sample, counts, X.dtype


class LinearDiscriminantAnalysis(
    _DiscriminantBase, discriminant_analysis.LinearDiscriminantAnalysis
):
    """scikit-learn's ``LinearDiscriminantAnalysis``, with the same model for each ``solver``.

    The signs of the columns of ``scalings_``, and so of ``transform``, may differ.
    """

    @name_invalid_columns
    def fit(self, X: Data, y: Data) -> Self:
        """Fit the rows of ``X`` with the labels ``y``."""
        sample, counts, dtype = self._prepare_sample(X, y)
        p, k = self.n_features_in_, len(counts)
        if counts.max() == 1:
            raise ValueError("The number of samples must be more than the number of classes.")
        if (self.n_components or 0) > min(p, k - 1):
            raise ValueError("n_components cannot be larger than min(n_features, n_classes - 1).")
        self._n_features_out = self._max_components = self.n_components or min(p, k - 1)
        store_cov = self.solver != "svd" or self.store_covariance
        with jax.enable_x64(True):
            result = fetch_result(
                *decompose_pooled(sample, np.float64(self.tol), self.solver, store_cov)
            )
        if not np.isfinite(result.coef).all():
            raise np.linalg.LinAlgError(
                "The covariance is singular; raise shrinkage, or use 'svd'."
            )
        if abs(self.priors_.sum() - 1) > 1e-5:
            warn_caller("The priors do not sum to 1. Renormalizing", UserWarning)

        coef, intercept = result.coef[:k, :p], result.intercept[:k]
        if k == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        fitted = {"coef_": coef, "intercept_": intercept, "means_": result.means[:k, :p]}
        fitted["priors_"] = self.priors_ / self.priors_.sum()
        if self.solver == "svd":
            fitted["xbar_"] = fitted["priors_"] @ fitted["means_"]
        if self.solver != "lsqr":
            fitted["scalings_"] = result.axes.columns[:p, : result.axes.axis_count]
            fitted["explained_variance_ratio_"] = result.axes.variance_ratios[
                : self._max_components
            ]
        if store_cov:
            fitted["covariance_"] = result.covariance[:p, :p]
        for name, value in fitted.items():
            setattr(self, name, value.astype(dtype))
        return self


class QuadraticDiscriminantAnalysis(
    _DiscriminantBase, discriminant_analysis.QuadraticDiscriminantAnalysis
):
    """scikit-learn's ``QuadraticDiscriminantAnalysis``, with the same model for each ``solver``.

    The signs of the columns of ``rotations_`` may differ.
    """

    @name_invalid_columns
    def fit(self, X: Data, y: Data) -> Self:
        """Fit the rows of ``X`` with the labels ``y``."""
        sample, counts, dtype = self._prepare_sample(X, y)
        p, k = self.n_features_in_, len(counts)
        if k < 2:
            raise ValueError("y has 1 class, and there must be at least 2.")
        if counts.min() == 1:
            raise ValueError(f"y has only 1 sample in class {self.classes_[counts.argmin()]}.")
        if self.solver == "eigen" and self.reg_param:
            raise ValueError("reg_param is not supported with solver='eigen'; use shrinkage")
        with jax.enable_x64(True):
            result = fetch_result(
                *decompose_classes(sample, np.float64(self.reg_param), self.solver)
            )
        if not (is_full_rank := result.values[:k, p - 1] > self.tol).all():
            parameter = "shrinkage" if self.solver == "eigen" else "reg_param"
            raise np.linalg.LinAlgError(
                f"The covariance matrix of class {self.classes_[is_full_rank.argmin()]} is not "
                f"full rank, since it has an eigenvalue below tol; raise {parameter}."
            )

        def split_by_class(stack: Any) -> list[np.ndarray]:
            return list(stack.astype(dtype))

        self.means_ = result.means[:k, :p].astype(dtype)
        self.scalings_ = split_by_class(result.values[:k, :p])
        self.rotations_ = split_by_class(result.vectors[:k, :p, :p])
        if self.store_covariance:
            self.covariance_ = split_by_class(result.covariances[:k, :p, :p])
        return self
