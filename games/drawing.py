"""A batch of games as HTML, for a notebook cell's last value."""

from html import escape

from llmenv.games import history
from llmenv.games.game import Game
from llmenv.games.state import State

MOST_GAMES = 8
_MOST_MOVES = 6


def draw_games(game: Game, state: State, lines: list[list[int]], endings: list[str], results: list[float]) -> str:
    """The first rows of a batch, with their latest moves. `endings` and `results` are those of all its rows."""
    turns = state.turn.tolist()
    figures = []
    for row, (drawing, line) in enumerate(zip(game.draw(state), lines, strict=True)):
        status = endings[row] or f"{game.sides[turns[row]]} to move"
        if results[row]:
            status = f"{game.sides[results[row] < 0]} wins by {status}"
        moves = " ".join(history.spell(line[-_MOST_MOVES:], game.notation()))
        earlier = "… " if len(line) > _MOST_MOVES else ""
        figures.append(
            f'<div style="width:min-content;min-width:12em">{drawing}<div><b>{row}</b> · {escape(status)}</div>'
            f'<div style="opacity:.7">{earlier}{escape(moves)}</div></div>'
        )
    more = f"<div>The first {len(lines)} of {len(endings):,} games.</div>" if len(endings) > len(lines) else ""
    return f'<div style="display:flex;flex-wrap:wrap;gap:1em;font-size:.9em">{"".join(figures)}</div>{more}'
