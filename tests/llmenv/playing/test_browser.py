"""The board in real JupyterLab, under Chromium."""

import pytest

from tests.support import jupyter, models

expect = pytest.importorskip("playwright.sync_api").expect
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("jupyterlab")
pytestmark = pytest.mark.skipif(jupyter.BROWSER is None, reason="no Chromium or Chrome on PATH")

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"
CELL = """
from llmenv import Template
from llmenv.playing import play

play("tiny", format=Template("<img src=x> {position}"), legal_only=True, pace=0, seed=0)
"""


@pytest.fixture(scope="module")
def widget(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    models.save_model(folder / "tiny")
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=metadata), folder / "a.ipynb"
    )
    expect.set_options(timeout=30_000)
    with jupyter.jupyter_lab(folder) as address, jupyter.browser_page() as page:
        jupyter.run_notebook(page, address("a.ipynb"))
        page.locator(".llmenv").wait_for(timeout=120_000)
        yield page.locator(".llmenv")


def square(widget, name):
    return widget.locator(f'[data-square="{name}"]')


def press(widget, name):
    widget.get_by_role("button", name=name, exact=True).click()


def new_game(widget, fen=START, color="White"):
    press(widget, "New game")
    widget.get_by_label("Colour").select_option(label=color)
    widget.get_by_label("FEN").fill(fen)
    press(widget, "Start")
    expect(widget.get_by_label("FEN")).to_be_hidden()
    return widget.locator(".moves button")


def test_clicked_and_dragged_moves_get_replies_with_tokens_and_can_be_undone(widget):
    moves = new_game(widget)
    square(widget, "e2").click()
    expect(widget.locator(".target")).to_have_count(2)
    square(widget, "e4").click()
    expect(moves).to_have_count(2)
    reply = moves.last.inner_text()
    assert "".join(widget.locator(".written code").all_inner_texts()) == f"␣{reply}"
    expect(widget.locator(".option.chosen.legal")).to_have_count(len(reply) + 2)
    expect(widget.locator(".arrows polygon").first).to_be_attached()
    expect(widget.locator(".last")).to_have_count(2)

    square(widget, "g1").drag_to(square(widget, "f3"))
    expect(moves).to_have_count(4)
    expect(moves.nth(2)).to_have_text("Nf3")
    widget.locator(".board").press("ArrowLeft")
    expect(widget.locator(".moves [aria-current]")).to_have_text("Nf3")
    press(widget, "Undo")
    expect(moves).to_have_text(["e4", reply])
    expect(square(widget, "g1").locator('[data-piece="N"]')).to_be_visible()


def test_the_picker_promotes_and_mate_ends_the_game(widget):
    moves = new_game(widget, "8/8/8/8/8/6k1/p7/7K b - - 0 1", "Black")
    square(widget, "a2").click()
    square(widget, "a1").click()
    press(widget, "Promote to rook")
    expect(moves).to_have_text(["a1=R#"])
    expect(widget.get_by_role("status")).to_have_text("0–1 Black wins by checkmate")
    expect(widget.locator(".check")).to_have_attribute("data-square", "h1")
    expect(widget.locator(".square").first).to_have_attribute("data-square", "h1")
    press(widget, "Flip")
    expect(widget.locator(".square").first).to_have_attribute("data-square", "a8")
    press(widget, "PGN")
    with widget.page.expect_download() as saved:
        widget.get_by_text("Download").click()
    assert saved.value.path().read_text().endswith("1... a1=R# 0-1\n")


def test_an_illegal_move_says_why_and_a_typed_one_is_played(widget):
    moves = new_game(widget)
    square(widget, "b1").drag_to(square(widget, "b4"))
    expect(widget.get_by_role("status")).to_have_text("No white knight on b1 can reach b4.")
    expect(square(widget, "b1").locator(".piece")).to_be_visible()
    widget.get_by_label("Your move").press_sequentially("d4\n")
    expect(moves).to_have_count(2)
    expect(widget.get_by_label("Your move")).to_have_value("")
    expect(widget.get_by_role("status")).to_be_empty()


def test_without_legal_only_rejected_attempts_show_and_markup_stays_text(widget):
    moves = new_game(widget)
    widget.get_by_label("Legal only").uncheck()
    square(widget, "e2").drag_to(square(widget, "e4"))
    expect(moves).to_have_count(2)
    widget.get_by_label("Legal only").check()
    expect(widget.locator(".rejected .remark")).to_have_count(5)
    expect(widget.locator(".prompt pre")).to_contain_text("<img src=x>")
    expect(widget.locator("img")).to_have_count(0)
