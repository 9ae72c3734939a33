"""The model card that a run leaves in `model/`."""

import json
from pathlib import Path
from typing import Any

from llmenv.common.options import without_secrets
from llmenv.games.starts import Starts
from llmenv.policies.lm.token_player import TokenPlayer
from llmenv.training.config.recipe import flatten
from llmenv.training.config.settings import TrainConfig
from llmenv.training.reporting.result import TrainResult

_MIRRORED = " The second player sees the board, and names squares, as if it were the first."
_WHOLE_REPLY = "print(tokenizer.decode(reply))  # Its reasoning, then any answer. `llmenv play` also keeps the budget."
_REASONED = """\
reasoning, _, text = tokenizer.decode(reply).partition({opener!r})
move = {reading}
print(reasoning, "→", move)"""
_CARD = """\
---
{metadata}
---

# A language model that plays {game}

Trained with llmenv from {origin}, in the format `{format}`. It writes one move after a prompt.{mirrored}

## Measures

{table}

{caption}{masked}

## Play a move

This asks for {move}. Nothing holds the answer to the legal ones here; `llmenv play MODEL --legal-only` does.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # This folder, or its name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
model = AutoModelForCausalLM.from_pretrained(name)
prompt = tokenizer({prompt!r}, add_special_tokens=False, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens={tokens}, do_sample=False)
reply = tokens[0, prompt["input_ids"].shape[1] :]
{ending}
```

## Recipe

The settings that differ from the defaults:

````toml
{recipe}
````
"""


def model_card(config: TrainConfig, player: TokenPlayer, result: TrainResult) -> str:
    """The model card as Markdown, without local paths, endpoints or secrets."""
    renderer, game = player.renderer, player.game
    vocabulary = player.format.reader.lexicon.vocabulary
    (prompt,) = player.prompts(Starts.of(game, [result.position]))
    base = _public(config.model.name)
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["llmenv", game.name]}
    metadata |= {"base_model": base} if base and not Path(config.model.name).exists() else {}
    usual = flatten(TrainConfig.model_construct().model_dump())
    changed = {key: value for key, value in flatten(config.model_dump()).items() if value != usual.get(key)}
    tokens = player.format.reader.limit
    if renderer.closer:
        reading = f"text.partition({renderer.closer!r})[0].strip()"
    elif renderer.notation.prefix_free:
        first = player.format.reader.lexicon.word_of_move[game.all_legal(game.parse([result.position])).cpu()]
        tokens = int((player.format.reader.lexicon.spellings[first, 0] >= 0).sum(-1).max())
        reading = "text"
    else:
        ends = "".join(f".replace({vocabulary.shown(stop)!r}, ' ')" for stop in vocabulary.stops)
        reading = f'(text{ends}.split() or [""])[0]'
    ending = f'text = "".join(map(tokenizer.decode, reply))\nmove = {reading}\nprint(move)'
    if renderer.reasoning:  # Only a chat model ends its reply, and its thoughts may hold drafts of the answer.
        ending = _WHOLE_REPLY if renderer.chat else _REASONED.format(opener=renderer.opener, reading=reading)
    return _CARD.format(
        metadata="\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items()),
        game=game.name,
        origin=f"`{base}`" if base else "random weights",
        format=renderer.label,
        mirrored=_MIRRORED if renderer.notation.mirrored else "",
        table=result.table().markdown(),
        caption=result.caption().replace(config.evaluation.opponent, _public(config.evaluation.opponent)),
        masked=" In games, only tokens that continue a legal move were sampled." * bool(config.evaluation.games),
        move=f"a move in `{result.position}`" if result.position else "the first move",
        prompt="".join(map(vocabulary.shown, prompt)),
        tokens=tokens,
        ending=ending,
        recipe="\n".join(
            f"{key} = {_toml(value if key.startswith('prompt.') else _public(value))}"
            for key, value in changed.items()
            if value is not None
        ),
    )


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items() if each is not None) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _public(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_public, value))
    if not isinstance(value, str):
        return value
    if "://" in value:
        return "an endpoint"
    value = without_secrets(value)
    return Path(value).name if Path(value.removeprefix("uci:")).is_absolute() else value
