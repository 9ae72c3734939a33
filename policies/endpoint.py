"""A model behind an OpenAI-compatible server, as a player."""

import os
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.games.errors import InputError, RunError
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.quoting import printable, quote
from llmenv.games.styles import Style, Template
from llmenv.policies.options import pop_count, pop_seconds, split_options
from llmenv.policies.text import accepted_words, marked_word, write_prompts

_OPTIONS = "model, api, key_env, concurrency, retries, timeout and max_tokens"
_HOPELESS = (401, 403, 404)  # Statuses that every other request would get too.
_MOST_FAILURES = 20  # In a row, before the server counts as gone.


class Reply(NamedTuple):
    """One try at a move."""

    text: str
    move: int = NO_MOVE
    """Its code, or `NO_MOVE` if the text is no legal move in the format's notation and markers."""
    error: str | None = None
    """Why the request failed. Then the model has given no answer, legal or not."""


class Endpoint:
    """A server and a model on it, from a text such as `http://localhost:8000/v1,model=NAME,concurrency=4`.

    The key comes from the environment variable that `key_env` names, and is cut out of all that is returned.
    """

    def __init__(self, text: str) -> None:
        address, options = split_options(text)
        self.url, implied = _base_url(address)
        self.api, model = options.pop("api", implied), options.pop("model", None)
        """`chat`, `completions`, or None to follow the format."""
        self.concurrency, self.max_tokens = pop_count(options, "concurrency") or 8, pop_count(options, "max_tokens")
        retries, timeout = pop_count(options, "retries", least=0), pop_seconds(options, "timeout") or 120.0
        variable = options.pop("key_env", None)
        if options:
            raise InputError(f"unknown endpoint option {quote(min(options))}: there are {_OPTIONS}")
        if self.api not in (None, "chat", "completions"):
            raise InputError(f"api must be chat or completions, not {quote(self.api)}")
        self._key = os.environ.get(variable or "OPENAI_API_KEY", "").strip()
        if variable and not self._key:
            raise InputError("key_env must name an environment variable that is set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("the endpoint's key holds characters that no key can have")
        try:
            import openai
        except ImportError:
            raise InputError("an endpoint needs the openai package: install llmenv's `endpoint` extra") from None
        self._openai, self._length_field = openai, "max_tokens"
        # The client insists on a key, even for a server that wants none.
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=3 if retries is None else retries,
            timeout=timeout,
        )
        self.close = weakref.finalize(self, self._client.close)
        self.model = self._find_model(model)

    def complete(self, prompt: str, *, chat: bool, max_tokens: int, temperature: float, seed: int) -> Reply:
        """The reply to one prompt, or the error that remains after the retries."""
        field = self._length_field
        request: dict[str, Any] = {"model": self.model, "temperature": temperature, "seed": seed, field: max_tokens}
        try:
            if chat:
                choice = self._client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **request)
                text = choice.choices[0].message.content
            else:  # The client's method for this route is deprecated, but servers of base models live by it.
                response: Any = self._client.post("/completions", body={"prompt": prompt, **request}, cast_to=object)
                text = response["choices"][0]["text"]
            return Reply(self._redact(text or ""))
        except self._openai.OpenAIError as error:
            status = getattr(error, "status_code", None)
            if status == 400 and chat and field == "max_tokens" and "max_completion_tokens" in str(error):
                self._length_field = "max_completion_tokens"  # Reasoning models take only this, many servers not.
                return self.complete(prompt, chat=chat, max_tokens=max_tokens, temperature=temperature, seed=seed)
            if status in _HOPELESS:
                raise RunError(f"{self.url} refuses the request: {self._describe(error)}") from None
            return Reply("", error=self._describe(error))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # The client does not validate bodies.
            return Reply("", error="the server's response holds no completion")

    def _find_model(self, given: str | None) -> str:
        """Asking for the list of models also shows, before any work, whether the server is there."""
        try:
            names = [each.id for each in self._client.with_options(max_retries=1).models.list().data]
        except (self._openai.APIConnectionError, self._openai.AuthenticationError) as error:
            raise InputError(f"cannot use the endpoint {self.url}: {self._describe(error)}") from None
        except (self._openai.OpenAIError, AttributeError, TypeError, ValueError):  # Not every server has a list.
            names = []
        if not given and len(names) != 1:
            offer = f"; it offers {self._redact(', '.join(map(str, names[:5])))}" if names else ""
            raise InputError(f"name the model, as in {self.url},model=NAME{offer}")
        return given or names[0]

    def _describe(self, error: Exception) -> str:
        status = getattr(error, "status_code", None)
        text = str(error).removeprefix(f"Error code: {status} - ")
        return printable(self._redact(f"HTTP {status}: {text}" if status else text))[:300]

    def _redact(self, text: str) -> str:
        # A short placeholder such as `x` is no secret, and would be found in moves.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


class EndpointPlayer:
    """Asks an endpoint for whole moves. After `attempts` illegal ones in a row it resigns.

    A failed request is never an illegal move: as a player, it raises `RunError`.
    """

    on_host = True

    def __init__(self, endpoint: Endpoint, game: Game, style: Style, *, temperature: float = 1.0, attempts: int = 5):
        self.endpoint, self.game, self.style = endpoint, game, style
        self.temperature, self.attempts = temperature, attempts
        self.chat = endpoint.api == "chat" if endpoint.api else isinstance(style, Template) and style.chat
        reasoning = style.reasoning if isinstance(style, Template) else 0
        # A chat reply cannot be started for the model, so it needs room to get to its answer.
        self.max_tokens = endpoint.max_tokens or (reasoning or (1024 if self.chat else 0)) + 32
        self.prefilled = not (self.chat or reasoning)
        """Whether the prompt ends with the marker that opens the answer."""
        self._failures = 0

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        chosen = [NO_MOVE] * len(games)
        for row, replies in self.try_moves(games, mask.nonzero().flatten().tolist(), games.draw()):
            if replies[-1].error:
                raise RunError(f"a request to {self.endpoint.url} failed: {replies[-1].error}")
            chosen[row] = replies[-1].move
        return torch.tensor(chosen, device=games.device)

    def try_moves(self, games: Games, rows: Sequence[int], keys: Tensor) -> Iterator[tuple[int, list[Reply]]]:
        """Each of `rows` as it finishes, with its replies up to the first legal one. `keys` [B] seed them."""
        prompts = dict(zip(rows, write_prompts(self.style, games, rows, opener=self.prefilled), strict=True))
        legal, seeds = accepted_words(games.game, games.state, self.style.notation), noise.below(keys, 2**30).tolist()

        def attempt(row: int) -> tuple[int, list[Reply]]:
            replies: list[Reply] = []
            while len(replies) < self.attempts and not (replies and (replies[-1].move or replies[-1].error)):
                reply = self.endpoint.complete(
                    prompts[row],
                    chat=self.chat,
                    max_tokens=self.max_tokens,
                    temperature=self.temperature,
                    seed=seeds[row] + len(replies),
                )
                word = marked_word(self.style, reply.text, opened=self.prefilled)
                replies.append(reply._replace(move=legal[row].get(word or "", NO_MOVE)))
            return row, replies

        # Unlike an executor's, this pool's threads do not hold up an interrupt.
        with ThreadPool(self.endpoint.concurrency) as pool:
            for row, replies in pool.imap_unordered(attempt, rows):
                yield row, replies
                self._failures = self._failures + 1 if replies[0].error else 0
                if self._failures >= _MOST_FAILURES:
                    self._failures = 0
                    cause = replies[0].error
                    raise RunError(f"{_MOST_FAILURES} requests in a row to {self.endpoint.url} failed: {cause}")

    def close(self) -> None:
        self.endpoint.close()


def _base_url(address: str) -> tuple[str, str | None]:
    """The URL that the client wants, and the API that the given one points into, if it does."""
    try:
        parts = urlsplit(address)
        usable = bool(parts.hostname) and parts.port != 0 and address.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise InputError("the endpoint's URL is malformed: write it as in http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise InputError("an endpoint's URL takes no password or query: put the key in OPENAI_API_KEY")
    url = address.rstrip("/")
    for tail, api in (("/chat/completions", "chat"), ("/completions", "completions")):
        if url.endswith(tail):
            return url.removesuffix(tail), api
    return url if parts.path.strip("/") else f"{url}/v1", None
