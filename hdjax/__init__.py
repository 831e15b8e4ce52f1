"""High-dimensional statistics as pure, jitted, differentiable JAX functions."""

from hdjax import metrics, multitest, prox, selection, simulate, theory, tuning
from hdjax._core.failure import ConvergenceWarning
from hdjax.multitest import (
    Rejections,
    adjust_pvalues,
    benjamini_hochberg,
    benjamini_yekutieli,
    bonferroni,
    holm,
    step_up,
    storey,
)
from hdjax.regression import (
    LassoResult,
    LogisticPathResult,
    PathResult,
    elastic_net,
    group_lasso,
    group_lasso_path,
    lam_max,
    lasso,
    lasso_path,
)
from hdjax.regression._constrained import ConstrainedLassoResult, constrained_lasso
from hdjax.regression._proximal import ProximalResult, proximal_gradient
from hdjax.regression._result import LogisticResult
from hdjax.regression._sqrt_lasso import SqrtLassoResult, sqrt_lasso
from hdjax.regression._stages import adaptive_lasso, gauss_lasso
from hdjax.selection import (
    best_subset,
    forward_backward,
    forward_selection,
    orthogonal_subset,
    progressive,
    projection,
    segment,
    universal_threshold,
)
from hdjax.studies import StudyResult, StudySummary, monte_carlo, study
from hdjax.tuning import (
    CVResult,
    LogisticCVResult,
    TuneResult,
    adaptive_lasso_cv,
    gauss_lasso_cv,
    group_lasso_cv,
    lasso_cv,
    tune,
)

__all__ = [
    "CVResult",
    "ConstrainedLassoResult",
    "ConvergenceWarning",
    "LassoResult",
    "LogisticCVResult",
    "LogisticPathResult",
    "LogisticResult",
    "PathResult",
    "ProximalResult",
    "Rejections",
    "SqrtLassoResult",
    "StudyResult",
    "StudySummary",
    "TuneResult",
    "adaptive_lasso",
    "adaptive_lasso_cv",
    "adjust_pvalues",
    "benjamini_hochberg",
    "benjamini_yekutieli",
    "best_subset",
    "bonferroni",
    "constrained_lasso",
    "elastic_net",
    "forward_backward",
    "forward_selection",
    "gauss_lasso",
    "gauss_lasso_cv",
    "group_lasso",
    "group_lasso_cv",
    "group_lasso_path",
    "holm",
    "lam_max",
    "lasso",
    "lasso_cv",
    "lasso_path",
    "metrics",
    "monte_carlo",
    "multitest",
    "orthogonal_subset",
    "progressive",
    "projection",
    "prox",
    "proximal_gradient",
    "segment",
    "selection",
    "simulate",
    "sqrt_lasso",
    "step_up",
    "storey",
    "study",
    "theory",
    "tune",
    "tuning",
    "universal_threshold",
]
