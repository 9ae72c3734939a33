import pytest
import torch

from llmenv import Template
from llmenv.games.chess import Chess
from llmenv.games.game import NO_MOVE
from llmenv.playing.seats import load_player
from llmenv.playing.table import ONE_ROW, Table
from llmenv.policies import ModelPlayer
from llmenv.policies.lm.loading import Card, Loaded, save_model
from llmenv.policies.lm.thought import ThoughtRecorder
from tests.support import envs, models

MATE_IN_ONE = "7k/8/6K1/8/8/8/8/R7 w - - 0 1"
TAGGED = Template("{position}", answer="<a>{move}</a>")


def player_of(format, kind="characters", **options):
    tokenizer = models.tokenizer(kind)
    return ModelPlayer(models.model(tokenizer), tokenizer, Chess(), format, **options)


def think(player, games):
    thoughts = []
    with player.configured(on_thought=thoughts.append):
        player(games, ONE_ROW)
    return thoughts[-1]


def chosen(attempt):
    return [option for step in attempt.steps for option in step if option.chosen]


@pytest.mark.parametrize(("format", "kind"), [("pgn", "bpe"), ("squares", "characters"), (TAGGED, "sentencepiece")])
def test_watching_changes_nothing_about_the_move(format, kind):
    player, games = player_of(format, kind, legal_only=True), Table(Chess(), seed=0).games()
    thought = think(player, games)
    assert thought.move == player(games, ONE_ROW)
    (attempt,) = thought.attempts
    assert all(option.legal for option in chosen(attempt)) and len(chosen(attempt)) == len(attempt.steps)


def test_probabilities_are_those_of_a_plain_forward_pass():
    player = player_of("pgn", legal_only=True, temperature=0.7)
    thought = think(player, Table(Chess(), seed=0).games())
    options = chosen(thought.attempts[0])
    tokens = player.tokenizer.convert_tokens_to_ids([*thought.prompt, *(option.text for option in options)])
    with torch.no_grad():
        plain = (player.model.lm(torch.tensor([tokens])).logits[0] / 0.7).softmax(1)
    expected = [plain[n - 1, tokens[n]].item() for n in range(len(thought.prompt), len(tokens))]
    assert thought.prompt == "1."
    assert [option.probability for option in options] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("slow", ["", "asked to"])
def test_the_likeliest_moves_add_up_to_the_legal_mass(slow):
    player, table = player_of("pgn", "bpe", legal_only=True), Table(Chess(), MATE_IN_ONE, seed=0)
    player.model.slow = slow
    thought = think(player, table.games())
    probabilities = [each.probability for each in thought.candidates]
    assert sorted(each.move for each in thought.candidates) == sorted(table.position.state.legal_moves()[0])
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(player.legal_mass(table.position)[0], rel=1e-3)


def test_a_model_that_runs_out_of_attempts_is_held_to_legal_tokens():
    player, table = player_of("pgn"), Table(Chess(), seed=0)
    thought = think(player, table.games())
    *rejected, last = thought.attempts
    assert len(rejected) == 5 and all(each.rejection and not chosen(each)[-1].legal for each in rejected)
    assert last.legal_only and not last.rejection and thought.move in Chess().all_legal(table.position.state)
    assert not player.legal_only


def test_reasoning_that_never_answers_resigns():
    player = player_of(Template("{position}", answer="<a>{move}</a>", reasoning=3), attempts=1)
    thought = think(player, Table(Chess(), seed=0).games())
    assert thought.move == NO_MOVE and "ran out of tokens" in thought.attempts[-1].rejection
    assert {option.legal for option in chosen(thought.attempts[0])} == {None}


def test_reasoning_is_shown_as_it_was_written_and_a_forced_answer_is_marked(monkeypatch):
    words = "über ♞ 思考"
    tokens = models.tokenizer("bpe").encode(words)
    style = Template("{position}", answer="<a>{move}</a>", reasoning=len(tokens), force_answer=True)
    player = player_of(style, "bpe", legal_only=True)
    sample = player.sampler.sampling.sample

    def scripted(*arguments):
        action, log_prob = sample(*arguments)
        return torch.tensor([tokens.pop(0)]) if tokens else action, log_prob

    monkeypatch.setattr(player.sampler.sampling, "sample", scripted)
    (attempt,) = think(player, Table(Chess(), seed=0).games()).attempts
    assert "".join(option.text for option in chosen(attempt) if option.legal is None) == f"{words}<a>"
    assert attempt.forced and not attempt.rejection


@pytest.mark.parametrize(
    ("format", "texts"),
    [
        ("pgn", [" Ra8 ", " Ra8#\n", " Ra8+ ", " Ra7+ ", " Ra ", "Ra8 ", " Rb2 ", " Kh7 "]),
        (TAGGED, ["Ra8</a>", " Ra8# </a>", "Ra7#</a>", "R a8</a>", "Ra</a>"]),
    ],
)
def test_tokens_are_marked_legal_exactly_when_the_env_accepts_the_move(format, texts):
    player, position = player_of(format), Table(Chess(), MATE_IN_ONE).position
    reader, accepted = player.format.reader, []
    for text in texts:
        env = envs.Table(envs.make(format=format, positions=[MATE_IN_ONE]))
        accepted.append(bool(env.type(text)["moved"]))
        player.prompts(position)
        recorder = ThoughtRecorder(position, player.renderer, player.sampler, player.decoder, lambda _: None)
        marked = []
        for token in torch.tensor(player.tokenizer.convert_tokens_to_ids(list(text))):
            marked += [each.legal for each in recorder._options(torch.zeros(1, 32), int(token), True) if each.chosen]
            reader.read(token[None], ~reader.ended)
        assert all(marked) == accepted[-1], text
    assert set(accepted) == {True, False}


def test_the_value_comes_from_the_saved_value_head(tmp_path):
    player, games = player_of("squares", legal_only=True), Table(Chess(), seed=0).games()
    assert think(player, games).value is None
    head = {"weight": torch.ones(1, 32), "bias": torch.tensor([0.5])}  # Normalised features add up to 0.
    save_model(tmp_path, Loaded(player.model.lm, player.tokenizer, Card("chess", "squares"), head))
    assert think(load_player(Chess(), tmp_path), games).value == pytest.approx(0.5, abs=1e-4)
