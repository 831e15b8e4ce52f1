"""The graphical lasso: its dual problem, solvers, duality gap and derivative."""
