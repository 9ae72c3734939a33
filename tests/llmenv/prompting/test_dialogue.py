import chess
import pytest
import torch

import llmenv
from llmenv.games import Games
from llmenv.games.chess import Chess
from llmenv.prompting.chat import as_dicts
from llmenv.prompting.options import PromptOptions
from tests.support import chats, models
from tests.support.endpoint import serve

DIALOGUE = Chess().formats["dialogue"]


def first_move(games, mask):
    return games.game.legal(games.state, 1)[:, 0]


class Talk:
    """One game, whose context is rebuilt from the edits alone."""

    def __init__(self, tokenizer, **changes):
        options = {name: changes.pop(name) for name in ("max_context", "on_illegal", "stop_tokens") if name in changes}
        self.tokenizer, self.context = tokenizer, []
        style = PromptOptions.of(changes).style(Chess(), DIALOGUE)
        self.env = llmenv.make("chess", tokenizer, format=style, opponent=first_move, **options)
        self.take(self.env.reset())

    def take(self, td):
        self.td = td
        self.context = self.context[: td["keep"].item()] + td["tokens"][0, : td["count"].item()].tolist()

    def say(self, text):
        for token in self.env.format.vocabulary.encode_rest(text) if isinstance(text, str) else text:
            self.take(self.env.step(self.td.set("action", torch.tensor([token])))["next"])
        return self.td

    @property
    def text(self):
        return self.tokenizer.decode(self.context)

    @property
    def messages(self):
        return as_dicts(self.env.format.turn.conversations[0])


@pytest.mark.parametrize("template", ["plain", "switchable", "thinking"])
def test_the_tokens_are_the_chat_templates_through_a_rejection_and_stripped_reasoning(template):
    talk = Talk(tokenizer := chats.tokenizer(template), reasoning=60)
    opening = "" if template == "thinking" else "<think>"
    for move in ("Ke2", "e4", "d4"):
        td = talk.say(f"{opening}Not <answer>a4</answer>.</think>\n<answer>{move}</answer>")
        assert (td["illegal"].item(), td["moved"].item()) == (move == "Ke2", move != "Ke2")
        expected = tokenizer.apply_chat_template(talk.messages, add_generation_prompt=True, enable_thinking=True)
        assert talk.context == expected["input_ids"]
    assert [each["role"] for each in talk.messages] == ["system", *["user", "assistant"] * 3, "user"]
    assert talk.messages[3]["content"] == "No white king can reach e2. Answer again, with a legal move."
    assert ("a4" in talk.text) == (template == "plain")
    assert talk.env.fens()[0] in talk.messages[-1]["content"]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("plain", "assistant\n<answer>"),
        ("strict", "assistant\n<answer>"),
        ("switchable", "assistant\n<think>\n\n</think>\n\n<answer>"),
        ("thinking", "assistant\n<answer>"),
        ("channels", "assistant<|channel|>final<|message|><answer>"),
    ],
)
@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_without_reasoning_the_prompt_ends_where_an_answer_begins(template, ending, kind):
    talk = Talk(chats.tokenizer(template, kind))
    shown = talk.env.format.vocabulary.shown
    assert talk.say("e4</answer>")["moved"]
    text = "".join(map(shown, talk.context))
    if kind == "sentencepiece":  # This one puts a space after each special token.
        text = text.replace("> ", ">")
    assert text.endswith(ending) and "<answer>e4</answer><|end|>" in text and "You are playing chess" in text


def test_sampled_ids_stay_as_they_are_even_once_older_turns_are_dropped():
    talk = Talk(tokenizer := chats.tokenizer(), turns=1, answer="<answer> {move}</answer>")
    talk.say(" a3</answer>")
    spelled = tokenizer.convert_tokens_to_ids(list("Ġe4</answer>"))
    assert spelled != tokenizer.encode(" e4</answer>")
    talk.say(spelled)
    assert str(spelled)[1:-1] in str(talk.context) and "a3</answer>" not in talk.text
    assert (
        talk.text
        == tokenizer.apply_chat_template(talk.messages, add_generation_prompt=True, tokenize=False) + "<answer>"
    )


def test_the_oldest_turns_make_room_in_a_full_context():
    talk = Talk(chats.tokenizer(), max_context=420)
    for move in ("a3", "b3", "c3", "d3"):
        assert not talk.say(f"{move}</answer>")["done"] and len(talk.context) < 420
    assert "d3</answer>" in talk.text and "a3</answer>" not in talk.text


def test_without_feedback_an_answer_is_taken_back_and_a_random_move_stands_in_for_one():
    talk = Talk(chats.tokenizer(), feedback=False)
    before = talk.context
    assert talk.say("Ke2</answer>")["illegal"] and talk.context == before
    talk = Talk(chats.tokenizer(), on_illegal="random")
    talk.say("Ke2</answer>")
    played = chess.Board().san(chess.Move.from_uci(talk.env.games.records()[0].moves[0]))
    assert talk.messages[2]["content"] == f"<answer>{played}</answer>"


def test_every_stop_token_of_the_generation_config_ends_a_turn(tmp_path):
    tokenizer = chats.tokenizer()
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    assert not Talk(tokenizer).say([end])["illegal"]
    lm = models.model(tokenizer, eos_token_id=[0, end])
    for each in (lm, tokenizer):
        each.save_pretrained(tmp_path)
    assert Talk(str(tmp_path)).say([end])["illegal"]
    assert llmenv.find_player(tmp_path, Chess()).format.vocabulary.stops == [0, end]


def test_feedback_does_not_repeat_what_could_be_a_templates_token():
    talk = Talk(chats.tokenizer(), reasoning=40)
    talk.say(talk.tokenizer.convert_tokens_to_ids(list("<answer><|end|></answer>")))
    assert talk.messages[-1]["content"].startswith("Your reply has no move in the form <answer>MOVE</answer>.")


def test_an_endpoint_gets_the_messages_of_the_env():
    talk, script = Talk(chats.tokenizer()), ["Ke2", "e4", "d4", "c4"]
    expected = []
    for move in script:
        expected.append(talk.messages)
        talk.say(f"{move}</answer>")
    with serve(lambda _: f"<answer>{script.pop(0)}</answer>") as server:
        player, games = llmenv.find_player(server.url, Chess(), format="dialogue"), Games(Chess(), 1)
        for mover in [player, first_move] * 3:
            games.play(mover(games, games.live), games.live)
    assert [request["messages"] for request in server.requests] == expected


def test_a_local_player_sees_the_context_of_the_env():
    tokenizer = chats.tokenizer("switchable")
    player = llmenv.policies.ModelPlayer(
        models.model(tokenizer, "llama", max_position_embeddings=2048), tokenizer, Chess(), "dialogue", legal_only=True
    )
    talk, games, seen = Talk(tokenizer), Games(Chess(), 1), []
    player.on_token = lambda _, token: seen.append((player.decoder.contexts[0], token.item()))
    for mover in [player, first_move] * 3:
        games.play(mover(games, games.live), games.live)
    for context, token in seen:
        assert context == talk.context
        talk.say([token])
    assert talk.env.games.played.item() == 6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"chat": False, "system": "x"}, "needs a chat format"), ({"chat_options": {"enable_thinking": True}}, "budget")],
)
def test_options_that_cannot_work_are_refused(changes, cause):
    with pytest.raises(llmenv.InputError, match=cause):
        llmenv.Template("{position}", **{"chat": True} | changes)
