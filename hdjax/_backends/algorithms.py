"""The methods for which platforms need different algorithms, not just faster operations."""

from typing import Literal, NamedTuple


class Algorithms(NamedTuple):
    """The algorithm for each method. The defaults take few, large, parallel steps."""

    lasso_path: Literal["working_set", "active_set"] = "working_set"
    nodewise_lasso: Literal["working_set", "coordinate_descent"] = "working_set"
    graphical_lasso: Literal["dual_gradient", "column_descent"] = "dual_gradient"
    graphical_lasso_tangent: Literal["dense", "sparse"] = "dense"
    kmeans_start: Literal["lloyd", "seeding"] = "lloyd"
    eigensolver_start: Literal["random", "lanczos"] = "random"
    pvalue_threshold: Literal["sorting", "counting"] = "sorting"
    class_scatter: Literal["sorted_blocks", "per_class"] = "sorted_blocks"


PARALLEL_ALGORITHMS = Algorithms()
SEQUENTIAL_ALGORITHMS = Algorithms(
    lasso_path="active_set",
    nodewise_lasso="coordinate_descent",
    graphical_lasso="column_descent",
    graphical_lasso_tangent="sparse",
    kmeans_start="seeding",
    eigensolver_start="lanczos",
    pvalue_threshold="counting",
    class_scatter="per_class",
)
