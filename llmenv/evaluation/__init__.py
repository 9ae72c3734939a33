"""Measuring a player: how often its moves are legal, how it does in games, and which puzzles it solves."""

from llmenv.evaluation.comparison import Comparison, compare
from llmenv.evaluation.evaluating import evaluate
from llmenv.evaluation.rating.api import rate
from llmenv.evaluation.rating.result import Ratings
from llmenv.evaluation.result import Evaluation

__all__ = ["Comparison", "Evaluation", "Ratings", "compare", "evaluate", "rate"]
