import re
from base64 import b64decode

import torch

from llmenv.catalog import find_game
from llmenv.games import Games, Record, Starts
from llmenv.games.chess import Boards, Chess


def test_a_board_is_an_image_of_its_pieces_with_the_check_marked():
    quiet, check = (
        b64decode(re.search(r"base64,([^\"]+)", html)[1]).decode()
        for html in Chess().draw(Boards.from_fens(["4k3/8/8/8/8/8/8/R3K3 b - - 0 1", "R3k3/8/8/8/8/8/8/4K3 b - - 0 1"]))
    )
    assert "white-rook" in quiet and "white-queen" not in quiet
    assert "check_gradient" in check and "check_gradient" not in quiet


def test_a_game_shows_its_result_and_latest_moves():
    start = Starts.of(Chess(), [Record(None, ("f2f3", "e7e5", "g2g4"))])
    games = Games(Chess(), 2, start)
    games.play(torch.full((2,), Chess().read_move(start.state, "Qh4")), torch.tensor([True, False]))
    html = games._repr_html_()
    assert "black wins by checkmate" in html and "f3 e5 g4 Qh4#" in html and "black to move" in html


def test_a_large_batch_of_any_game_shows_its_first_rows():
    html = Games(find_game("connect4"), 1000)._repr_html_()
    assert html.count("x to move") == 8 and "The first 8 of 1,000 games" in html
