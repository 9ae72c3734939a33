"""Metrics, logs, plots and the results of a training run."""
