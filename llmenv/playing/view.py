"""A session as the JSON that the browser draws. The browser knows no rules."""

from dataclasses import asdict
from typing import Any

from llmenv.games.chess.drawing import placement
from llmenv.playing.session import Session

_CANDIDATES = 5
_RESULTS = {1: "1–0", 0: "½–½", -1: "0–1", None: ""}


def describe(session: Session) -> dict[str, Any]:
    table = session.table
    shown = table.played if session.shown is None else session.shown
    state = table.positions[shown].state
    (fen,) = table.game.describe(state)
    may_move = session.shown is None and not table.over and table.turn == session.person
    return {
        "fen": fen,
        **placement(fen),
        "last": table.record.moves[shown - 1] if shown else None,
        "legal": table.game.list_moves(state, "uci")[0] if may_move else [],
        "moves": table.moves,
        "firstPly": int(table.positions[0].state.ply),
        "shown": shown,
        "turn": table.turn,
        "names": [seat.name for seat in session.seats],
        "person": session.person,
        "bottom": session.bottom,
        "result": _RESULTS[None if table.result is None else round(table.result)],
        "outcome": table.outcome,
        "thinking": session.thinking,
        "paused": session.paused,
        "notice": session.notice,
        "sampling": {"temperature": session.temperature, "legalOnly": session.legal_only} if session.models else None,
        "thought": _thought(session, shown),
    }


def _thought(session: Session, shown: int) -> dict[str, Any] | None:
    """The turn in progress, or else the latest one that led to the position shown. Its move is always listed."""
    table, limit = session.table, shown + (session.shown is None)
    before = max((played for played in session.thoughts if played < limit), default=None)
    if before is None:
        return None
    thought, state = session.thoughts[before], table.positions[before].state
    move = table.moves[before] if before < table.played else None
    candidates = thought.candidates[: _CANDIDATES - 1]
    others = thought.candidates[len(candidates) :]
    candidates += [each for each in others if each.move == move] or others[:1]
    return asdict(thought) | {
        "name": session.seats[int(state.turn)].name,
        "ply": int(state.ply),
        "move": move,
        "fresh": before >= shown - 1,
        "candidates": [candidate._asdict() for candidate in candidates],
        "legalMass": sum(candidate.probability for candidate in thought.candidates),
    }
