"""A model behind an OpenAI-compatible server, as a player."""

import os
import weakref
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any, Literal
from urllib.parse import urlsplit

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from llmenv.common.errors import InputError, RunError
from llmenv.common.options import Options, parse_options
from llmenv.common.quoting import printable
from llmenv.games import noise
from llmenv.games.games import Games
from llmenv.games.player import Reply
from llmenv.policies.generator import Completion, Request
from llmenv.policies.language import LanguagePlayer
from llmenv.transforms.formats import Renderer

_HOPELESS = (401, 403, 404)  # Statuses that every other request would get too.
_MOST_FAILURES = 20  # In a row, before the server counts as gone.


class _EndpointOptions(Options):
    model: str | None = None
    api: Literal["chat", "completions"] | None = None
    key_env: str | None = None
    concurrency: PositiveInt = 8
    retries: NonNegativeInt = 3
    timeout: PositiveFloat = 120.0
    max_tokens: PositiveInt | None = None


class Endpoint:
    """A `Generator` on a server, from a text such as `http://localhost:8000/v1,model=NAME,concurrency=4`.

    The key comes from the environment variable that `key_env` names, and is cut out of all that is returned.
    """

    def __init__(self, text: str) -> None:
        address, options = parse_options(text, _EndpointOptions)
        self.url, implied = _base_url(address)
        self.api = options.api or implied
        """`chat`, `completions`, or None until a format decides."""
        self.concurrency = options.concurrency
        self.max_tokens = options.max_tokens
        self._failures = 0
        self._key = os.environ.get(options.key_env or "OPENAI_API_KEY", "").strip()
        if options.key_env and not self._key:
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
            max_retries=options.retries,
            timeout=options.timeout,
        )
        self.close = weakref.finalize(self, self._client.close)
        self.model = self._find_model(options.model)

    def generate(self, request: Request[str]) -> Iterator[tuple[int, Completion]]:
        seeds = noise.below(request.keys, 2**30).tolist()

        def complete(row: int) -> tuple[int, Completion]:
            return row, self._complete(request.prompts[row], request.temperature, seeds[row])

        # Unlike an executor's, this pool's threads do not hold up an interrupt.
        with ThreadPool(self.concurrency) as pool:
            for row, completion in pool.imap_unordered(complete, request.prompts):
                yield row, completion
                self._failures = self._failures + 1 if completion.error else 0
                if self._failures >= _MOST_FAILURES:
                    self._failures = 0
                    raise RunError(f"{_MOST_FAILURES} requests in a row to {self.url} failed: {completion.error}")

    def _complete(self, prompt: str, temperature: float, seed: int) -> Completion:
        """The reply to one prompt, or the error that remains after the retries."""
        field = self._length_field
        chat = self.api == "chat"
        body: dict[str, Any] = {"model": self.model, "temperature": temperature, "seed": seed, field: self.max_tokens}
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        try:
            # The client's own method for /completions is deprecated, but servers of base models live by it.
            response: Any = self._client.post(
                "/chat/completions" if chat else "/completions", body=body, cast_to=object
            )
            choice = response["choices"][0]
            text = choice["message"].get("content") if chat else choice["text"]
            return Completion(self._redact(text or ""), "length" if choice.get("finish_reason") == "length" else "stop")
        except self._openai.OpenAIError as error:
            status = getattr(error, "status_code", None)
            if status == 400 and chat and field == "max_tokens" and "max_completion_tokens" in str(error):
                self._length_field = "max_completion_tokens"  # Reasoning models take only this, many servers not.
                return self._complete(prompt, temperature, seed)
            if status in _HOPELESS:
                raise RunError(f"{self.url} refuses the request: {self._describe(error)}") from None
            return Completion("", "error", error=self._describe(error))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # The client does not validate bodies.
            return Completion("", "error", error="the server's response holds no completion")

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


class EndpointPlayer(LanguagePlayer):
    """A failed request is never an illegal move: when called as a player, it raises `RunError`."""

    samples = 1

    def __init__(self, endpoint: Endpoint, renderer: Renderer, *, temperature: float = 1.0, attempts: int = 5) -> None:
        super().__init__(renderer, temperature, attempts)
        self.endpoint = endpoint
        endpoint.api = endpoint.api or ("chat" if renderer.chat else "completions")
        self.chat = endpoint.api == "chat"
        # A chat reply cannot be started for the model, so it needs room to get to its answer.
        endpoint.max_tokens = endpoint.max_tokens or (renderer.reasoning or 1024 * self.chat) + 32

    @property
    def name(self) -> str:
        return self.endpoint.url

    def ask(self, games: Games, mask: Tensor, keys: Tensor) -> Iterator[tuple[int, Reply]]:
        renderer = self.renderer
        rows = mask.nonzero().flatten().tolist()
        opened = not (self.chat or renderer.reasoning)
        prompts = {
            row: text + renderer.opener * opened for row, text in zip(rows, renderer.prompts(games, rows), strict=True)
        }
        for row, completion in self.endpoint.generate(Request(prompts, keys, self.temperature)):
            word = renderer.read(completion.text, opened)
            position = games.state.take(torch.tensor([row], device=games.device))
            move = int(games.game.find_moves(position, [word or ""], self.notation))
            if word is None or (self.chat and not (renderer.closer or move)):  # Then the move can be anywhere.
                word = completion.text.strip()
            yield row, Reply(completion.text, word, move, completion.error)

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"model": self.endpoint.model}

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
