"""What each token of a Hugging Face tokenizer spells."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import InputError

Tokenizer = Any
"""A Hugging Face tokenizer. The alias spares an import of transformers."""


class Vocabulary:
    """Byte-level BPE, SentencePiece and characters alike, as a list of plain strings."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int] = ()) -> None:
        self.tokenizer, self.size = tokenizer, len(tokenizer)
        self.name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
        self.eos: int | None = tokenizer.eos_token_id
        self.pieces = _pieces(tokenizer)
        """By token: the text it adds after other text. Special tokens add none."""
        self.ids: dict[str, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if piece:
                self.ids.setdefault(piece, []).append(token)
        stops = [token for token in (self.eos, *stop_tokens) if token is not None and 0 <= token < self.size]
        self.stops = [token for token in dict.fromkeys(stops) if token == self.eos or not self.pieces[token]]
        """The special tokens that end a turn, EOS first."""
        self.enders = self.stops + [token for token, piece in enumerate(self.pieces) if piece[:1].isspace()]
        """The tokens that end a word: the `stops`, and all that start with white space."""
        bos = tokenizer.bos_token_id
        self.bos: list[int] = [bos] if bos is not None and tokenizer("1")["input_ids"][:1] == [bos] else []

    def text(self, tokens: Sequence[int]) -> str:
        return "".join([self.pieces[token] for token in tokens])

    def shown(self, token: int) -> str:
        """A token's text, or its name if it is special."""
        return self.pieces[token] or self.tokenizer.convert_ids_to_tokens(token) or ""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that tokens add after other text, with special ones by name."""
        text = "".join(map(self.shown, tokens))
        if "\ufffd" not in text:
            return text
        # A character is split among tokens. The anchor keeps the tokenizer from dropping a leading space.
        anchor = self.ids["a"][-1]
        return self.tokenizer.decode([anchor, *tokens], clean_up_tokenization_spaces=False).removeprefix("a")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokens that spell each text exactly when they follow other text, as the tokenizer would choose."""
        encoded = self._raw(texts)
        wrong = [n for n, text in enumerate(texts) if self.text(encoded[n]) != text]
        # SentencePiece puts a space of its own before the text.
        for n, tokens in zip(wrong, self._raw([texts[n].removeprefix(" ") for n in wrong]), strict=True):
            encoded[n] = tokens if self.text(tokens) == texts[n] else self._longest_first(texts[n])
        return encoded

    def encode_prompts(self, texts: Sequence[str], *, chat: bool = False) -> list[list[int]]:
        """Tokens for texts that begin a context. A chat template writes its own special tokens."""
        encoded = self._raw(texts)
        if chat:
            return encoded
        for n, text in enumerate(texts):
            if text.isascii() and self.text(encoded[n]).removeprefix(" ") != text.removeprefix(" "):
                encoded[n] = self._longest_first(text)
        return [self.bos + tokens for tokens in encoded]

    def encode_rest(self, text: str) -> list[int]:
        """Tokens for the middle of a chat, where SentencePiece must not add its space."""
        (tokens,) = self._raw([text])
        if tokens and (first := self.pieces[tokens[0]]).startswith(" ") and not text.startswith(" "):
            return self._longest_first(first[1:]) + tokens[1:]
        return tokens

    def _raw(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        try:
            return self.tokenizer(list(texts), **options)["input_ids"]
        except Exception:  # Tokenizers with no unknown token raise a bare Exception for a missing one.
            return [self._longest_first(text) for text in texts]

    def _longest_first(self, text: str) -> list[int]:
        tokens, rest = [], text
        while rest:
            size = next((n for n in range(min(len(rest), 16), 0, -1) if rest[:n] in self.ids), None)
            if size is None:
                raise InputError(f"the tokenizer {self.name} cannot spell {rest[0]!r}, as in {text[:40]!r}")
            tokens.append(self.ids[rest[:size]][-1])  # The last, since byte fallbacks come first.
            rest = rest[size:]
        return tokens


def vocabulary(tokenizer: Tokenizer, stop_tokens: Sequence[int] | None = None) -> Vocabulary:
    """The vocabulary of a tokenizer, shared by the envs that use it.

    `stop_tokens` end a turn, as EOS does. The default is those of the generation config beside the tokenizer's files.
    """
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise InputError(f"expected a Hugging Face tokenizer, not {type(tokenizer).__name__}")
    stops = _saved_stop_tokens(tokenizer.name_or_path) if stop_tokens is None else stop_tokens
    eos = tokenizer.eos_token_id
    return _cached(tokenizer, len(tokenizer), eos, tuple(token for token in stops if token != eos))


def stop_tokens_of(generation_config: Any) -> list[int]:
    found = getattr(generation_config, "eos_token_id", None)
    return [found] if isinstance(found, int) else list(found or ())


def _saved_stop_tokens(name: str) -> list[int]:
    from transformers import GenerationConfig

    try:
        return stop_tokens_of(GenerationConfig.from_pretrained(name, local_files_only=True)) if name else []
    except OSError:  # Many tokenizers come without one.
        return []


@lru_cache(maxsize=4)
def _cached(tokenizer: Tokenizer, _size: int, _eos: int | None, stop_tokens: tuple[int, ...]) -> Vocabulary:
    return Vocabulary(tokenizer, stop_tokens)


def _pieces(tokenizer: Tokenizer) -> list[str]:
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    special = set(tokenizer.all_special_ids)
    special |= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    join = tokenizer.convert_tokens_to_string if backend is None else getattr(backend.decoder, "decode", None)
    # A decoder treats the first token differently, so each token is decoded after a plain one.
    anchor = next((token for token in ("a", "e", "1") if token in tokens), "a")
    if join is None or join([anchor, anchor]) == f"{anchor} {anchor}":
        # No decoder, or one that puts spaces between tokens that were never apart.
        pieces = [token.replace("▁", " ").replace("Ġ", " ").replace("Ċ", "\n") for token in tokens]
    else:
        skip = len(join([anchor]))
        pieces = [join([anchor, token])[skip:] for token in tokens]
    return ["" if token in special else piece for token, piece in enumerate(pieces)]


def padded(sequences: Sequence[Sequence[int]], width: int | None = None) -> Tensor:
    """[N, width] Token lists as int32 rows that end in −1."""
    width = max([1, *map(len, sequences)]) if width is None else width
    rows = [[*tokens, *[-1] * (width - len(tokens))] for tokens in sequences]
    return torch.tensor(rows, dtype=torch.int32).view(-1, width)
