"""Regressions in the two shapes that the tests of inference compile."""

import numpy as np

SMALL, WIDE = (40, 12), (90, 120)


def build_ar_covariance(p, rho):
    return rho ** abs(np.arange(p) - np.arange(p)[:, None])


def build_block_covariance(p, rho, size=10):
    labels = np.arange(p) // size
    return rho * (labels == labels[:, None]) + (1 - rho) * np.eye(p)


def draw_regression(rng, n, covariance, n_signals, strength):
    """Return ``X``, ``y`` and the true coefficients, with unit noise."""
    p = len(covariance)
    X = rng.normal(size=(n, p)) @ np.linalg.cholesky(covariance).T
    coef = strength * rng.choice([-1, 1], p) * (rng.permutation(p) < n_signals)
    return X, X @ coef + rng.normal(size=n), coef


def draw_small_regression(rng):
    X = rng.normal(size=SMALL)
    return X, X[:, :2] @ [3.0, -3.0] + rng.normal(size=len(X))


def draw_non_gaussian_null(rng, distribution):
    """Return ``X`` and ``y`` with zero coefficients, on which classical tests are too liberal."""
    X, y = rng.normal(size=WIDE), rng.normal(size=WIDE[0])
    if distribution == "t(3) rows":
        row_scale = 1 / np.sqrt(rng.chisquare(3, len(X)))
        return X * row_scale[:, None], y * row_scale
    return (X > 1.7).astype(float), np.exp(2 * y)
