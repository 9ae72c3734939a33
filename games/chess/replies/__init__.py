"""Judging what a model wrote: which move it chose, whether that is legal, and if not, why."""

from llmenv.games.chess.replies.judging import judge
from llmenv.games.chess.replies.verdicts import Reason, Verdict, judge_move

__all__ = ["Reason", "Verdict", "judge", "judge_move"]
