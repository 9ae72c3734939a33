"""Chat templates of the kinds that model families use, on a small tokenizer."""

from copy import deepcopy
from functools import cache

from tests.support import models

_TURN = "<|start|>{{ m.role }}\n%s<|end|>\n"
_EACH = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
_VISIBLE = "{{ m.content.split('</think>')[-1].lstrip('\\n') if m.role == 'assistant' else m.content }}"
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
TEMPLATES = {
    "plain": _EACH % (_TURN % "{{ m.content }}", "<|start|>assistant\n"),
    # It trims, and knows no system prompt.
    "strict": _EACH
    % (
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        + _TURN % "{{ m.content | trim }}",
        "<|start|>assistant\n",
    ),
    # It strips earlier reasoning, and thinking can be turned off.
    "switchable": _EACH
    % (
        _TURN % ("{% if loop.last and m.role == 'assistant' %}" + _EMPTY_THOUGHT + "{% endif %}" + _VISIBLE),
        "<|start|>assistant\n{% if not enable_thinking %}" + _EMPTY_THOUGHT + "{% endif %}",
    ),
    # Its prompt always opens a thought.
    "thinking": _EACH % (_TURN % _VISIBLE, "<|start|>assistant\n<think>\n"),
    "channels": _EACH
    % (
        "<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>"
        "{{ m.content.split('<|message|>')[-1] }}<|end|>",
        "<|start|>assistant",
    ),
}


@cache
def tokenizer(template="plain", kind="bpe"):
    """`<|end|>` ends a turn, but is not EOS."""
    tokens = deepcopy(models.tokenizer(kind))
    tokens.add_tokens(["<|start|>", "<|end|>", "<|channel|>", "<|message|>"], special_tokens=True)
    tokens.add_tokens(["<think>", "</think>"])
    tokens.chat_template = TEMPLATES[template]
    return tokens
