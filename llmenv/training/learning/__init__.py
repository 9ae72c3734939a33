"""Losses, optimizers and gradient steps."""
