"""A batch of games as HTML, for a notebook cell's last value."""

from html import escape

import torch

from llmenv.games import history
from llmenv.games.games import Games

_MOST_GAMES, _MOST_MOVES = 8, 6


def draw_games(games: Games) -> str:
    """The first few rows, each with how its game stands and its latest moves."""
    game, rows = games.game, list(range(min(len(games), _MOST_GAMES)))
    drawings = game.draw(games.state.take(torch.tensor(rows, device=games.device)))
    endings, results, turns = games.endings(), games.result(0).tolist(), games.state.turn.tolist()
    figures = []
    for row, drawing, (_, line) in zip(rows, drawings, games.lines(rows), strict=True):
        status = endings[row] or f"{game.sides[turns[row]]} to move"
        if results[row]:
            status = f"{game.sides[results[row] < 0]} wins by {status}"
        moves = ["…"] * (len(line) > _MOST_MOVES) + list(history.spell(line[-_MOST_MOVES:], game.notation()))
        figures.append(
            f'<div style="width:min-content;min-width:12em">{drawing}<div><b>{row}</b> · {escape(status)}</div>'
            f'<div style="opacity:.7">{escape(" ".join(moves))}</div></div>'
        )
    more = f"<div>The first {len(rows)} of {len(games):,} games.</div>" if len(games) > len(rows) else ""
    return f'<div style="display:flex;flex-wrap:wrap;gap:1em;font-size:.9em">{"".join(figures)}</div>{more}'
