"""Measuring a player: how often its moves are legal, how it does in games, and which puzzles it solves."""

from llmenv.evaluation.evaluating import evaluate
from llmenv.evaluation.result import Comparison, Evaluation, compare

__all__ = ["Comparison", "Evaluation", "compare", "evaluate"]
