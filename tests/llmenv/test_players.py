import pytest

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.options import without_secrets
from llmenv.evaluation import evaluate
from llmenv.games import Template
from llmenv.players import find_player, game_of, needs_consent
from llmenv.policies import GreedyPlayer
from llmenv.policies.lm.loading import Card, Loaded, save_model
from tests.support import models

CHESS = find_game("chess")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("model"))


def test_a_player_passes_through():
    player = find_player("greedy", CHESS)
    assert isinstance(player, GreedyPlayer)
    assert find_player(player, CHESS) is player
    assert game_of("greedy") is game_of("uci:stockfish") is game_of(player) is None


def test_the_card_chooses_game_and_format(tmp_path):
    tokenizer, connect4 = models.tokenizer(), find_game("connect4")
    save_model(tmp_path / "model", Loaded(models.model(tokenizer), tokenizer, Card("connect4", "transcript")))
    assert game_of(tmp_path) == game_of(str(tmp_path)) == "connect4"
    assert find_player(tmp_path, connect4).style == connect4.formats["transcript"]
    assert find_player(tmp_path, connect4, format="grid").style == connect4.formats["grid"]


def test_without_a_card_a_chat_template_chooses_chat(folder, tmp_path):
    assert find_player(folder, CHESS).style == CHESS.formats["chat"]
    (models.save_model(tmp_path) / "chat_template.jinja").unlink()
    assert find_player(tmp_path, CHESS).style == CHESS.formats["pgn"]


def test_the_prompt_can_be_changed(folder):
    listed = find_player(folder, CHESS, format="fen", list_moves=True).style
    assert listed.text == "FEN: {position}\nLegal moves: {legal_moves}\nMove:"
    own = find_player(folder, CHESS, format="pgn", template="{board}", answer="I choose {move}!").style
    assert (own.text, own.chat) == ("{board}\n", False)
    assert find_player(folder, CHESS, template="{board}").style == Template("{board}", "{move}", chat=True)
    marked = find_player(folder, CHESS, answer="I choose {move}!", reasoning=9).style
    assert (marked.opener, marked.closer, marked.reasoning, marked.chat) == ("I choose", "!", 9, True)
    assert "I choose MOVE!" in marked.text
    assert "<answer>" not in marked.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "morse"}, "unknown format"),
        ({"format": "pgn", "list_moves": True}, "need a template"),
        ({"template": "Your move?"}, "must show the game"),
        ({"answer": "no move"}, "exactly once"),
        ({"temperature": -1}, "temperature"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_bad_input(folder, options, cause):
    with pytest.raises(InputError, match=cause):
        find_player(folder, CHESS, **options)


def test_an_engine_plays_only_chess():
    with pytest.raises(InputError, match="plays chess"):
        find_player("uci:stockfish", find_game("connect4"))


URL = "http://127.0.0.1:1/v1"  # Never reached: each use is refused first, or only reads the text.
SECRET = "hunter2"
RANDOM = "Zq81hunter2LmN0pQ7rS5tUv"


@pytest.mark.parametrize(
    "option",
    [
        *(f"{name}={SECRET}" for name in ("hf_token", "x-api-key", "apiKey", "client_secret", "auth", "AccessToken")),
        f'extra_headers={{"X-Custom": "{SECRET}"}}',
        f'metadata={{"a": 1, "b": {{"api_key": "{SECRET}"}}}}',
        f"proxy=http://me:{SECRET}@host",
        f"user={RANDOM}",
        f"key_env=sk-proj-{SECRET}-abcdef",
        f"note={SECRET}-from-the-shell",
    ],
)
def test_a_secret_option_is_refused_unseen_and_can_be_dropped(option, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", f"{SECRET}-from-the-shell")
    for head in (f"{URL},model=m", "uci:stockfish", "search", "htp://host/v1", "org/model"):
        assert without_secrets(f"{head},{option}, depth=1") == f"{head}, depth=1"
        with pytest.raises(InputError, match="secret") as caught:
            find_player(f"{head},{option}", CHESS)
        assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"player": f"http://127.0.0.1:1/{RANDOM}/v1"},
        {"player": f"http://127.0.0.1:1/token/{SECRET}/v1"},
        {"player": f"htps://me:{SECRET}@host/v1"},
        {"player": f"host/v1?key={SECRET}"},
        {"player": f"HTTP:/host/{SECRET}/v1"},
        {"player": f"localhost:8000/{SECRET}"},
        {"opponent": f"uci:stockfish --token {SECRET}", "games": 2},
        {"opponent": f"uci:env API_KEY={SECRET} stockfish", "games": 2},
        {"engine": f"stockfish,License Key={SECRET}"},
        {"chat_options": {"hf_token": SECRET}},
    ],
)
def test_a_secret_is_refused_before_anything_is_written(options, tmp_path):
    with pytest.raises(InputError) as caught:
        evaluate(**{"player": "random"} | options, limit=1, out=tmp_path / "out")
    assert SECRET not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        f"{URL},max_tokens=9,stop_token_ids=[1, 2],skip_special_tokens=false,key_env=MY_KEY,prompt_cache_key=a",
        f'{URL},add_bos_token=true,eos_token_id=2,chat_template_kwargs={{"eos_token": "</s>"}},top_k=5',
        f'{URL},model=ft:gpt-4o-mini-2024-07-18:org::9AbCdEfG,reasoning={{"max_tokens": 9}}',
        f"{URL},model=/hub/snapshots/{'0a' * 20}",
        f"{URL},model=@cf/meta/llama-3,model=claude-3@20240620",
        f"https://host.invalid/accounts/{'0a' * 16}/ai/v1,model=Qwen/Qwen3-235B-A22B-Instruct-2507",
        "https://host.invalid/{key}/v1,key_env=MY_KEY",
        f"uci:/opt/Stockfish17DevelopmentBuild/run,WeightsFile=nets/{'0a' * 32}",
        "uci:ssh me@host stockfish,Skill Level=3,EvalFile=nn-1c0000000000.nnue,SyzygyPath=/a:/b",
    ],
)
def test_real_options_are_no_secrets(text):
    assert without_secrets(text) == text


def test_a_command_or_a_key_needs_consent(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert all(map(needs_consent, ["uci:stockfish", f"{URL}, key_env =HOME", "https://api.openai.com/v1,model=m"]))
    assert not any(map(needs_consent, ["random", "org/model", URL, "http://[", None, GreedyPlayer()]))
    monkeypatch.setenv("OPENAI_BASE_URL", URL)
    assert needs_consent(URL)


@pytest.mark.parametrize("stray", [SECRET, f"api_key {SECRET}", f" {SECRET},more", f"_x={SECRET}"])
@pytest.mark.parametrize(
    "start", [URL, f"{URL},model=m", f"{URL},retries=1", f'{URL},stop= ["a", "b"]', f'{URL},model="a,b"', "search"]
)
def test_a_piece_that_is_no_option_is_refused_unseen_and_can_be_dropped(start, stray, tmp_path):
    assert without_secrets(f"{start},{stray},temperature=1") == f"{start},temperature=1"
    with pytest.raises(InputError, match="name=value") as caught:
        evaluate(f"{start},{stray}", out=tmp_path / "out")
    assert SECRET not in str(caught.value) and not list(tmp_path.iterdir())
