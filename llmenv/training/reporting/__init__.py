"""Measuring a run, and showing it."""
