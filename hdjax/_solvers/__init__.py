"""Solvers for one penalised least-squares problem: no validation, batching or derivative."""
