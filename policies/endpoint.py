"""An OpenAI-compatible server, as a generator."""

import asyncio
import json
import logging
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from functools import cache
from ipaddress import ip_address
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmenv.common.errors import InputError, RunError
from llmenv.common.options import Options, parse_options
from llmenv.common.quoting import printable, quote
from llmenv.games import noise
from llmenv.policies.generator import Completion, Request

Prompt = str | list[dict[str, str]]

_HOPELESS = (401, 402, 403, 404)  # Statuses that every other request would get too.
_MOST_FAILURES = 20  # In a row, before the server counts as gone.
_REFUSALS = ("content_filter", "refusal", "safety")
_SECRET = re.compile(r"(?:api_?)?key|token|password|secret|authorization", re.IGNORECASE)


class EndpointOptions(Options, extra="allow"):
    """Any other option is a field of each request."""

    model: str | None = None
    api: Literal["chat", "completions"] | None = None
    key_env: str | None = None
    concurrency: PositiveInt = 8
    retries: NonNegativeInt = 3
    timeout: PositiveFloat = 120.0
    max_tokens: PositiveInt | None = None
    omit: str = ""
    input_price: NonNegativeFloat | None = None
    output_price: NonNegativeFloat | None = None


class Endpoint:
    """A `Generator` on a server, from a text such as `http://localhost:8000/v1,model=NAME,concurrency=4`.

    The key comes from the environment variable that `key_env` names, and is cut out of all that is returned.
    """

    def __init__(self, text: str) -> None:
        address, self.options = parse_options(text, EndpointOptions)
        options = self.options
        self.url, implied = _base_url(address)
        self.api = options.api or implied
        """`chat`, `completions`, or None until a format decides."""
        self.max_tokens = options.max_tokens
        self.fields = {name: _field(name, value) for name, value in (options.model_extra or {}).items()}
        if (options.input_price is None) != (options.output_price is None):
            raise InputError("give both input_price and output_price, each for a million tokens")
        self._failures = 0
        self._length_field = "max_completion_tokens" if "max_completion_tokens" in self.fields else "max_tokens"
        self._key = os.environ.get(options.key_env or "OPENAI_API_KEY", "").strip()
        if options.key_env and not self._key:
            raise InputError("key_env must name an environment variable that is set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("the endpoint's key holds characters that no key can have")
        try:
            import openai
            from anyio.from_thread import start_blocking_portal
        except ImportError:
            raise InputError("an endpoint needs the openai package: install llmenv's `endpoint` extra") from None
        if self._key and not options.key_env:
            warn_of_stranger(urlsplit(self.url).hostname or "")
        self._openai = openai
        # The client insists on a key, even for a server that wants none.
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=options.retries,
            timeout=options.timeout,
            http_client=_bounded_client(options.timeout),
        )
        cleanup = ExitStack()
        self._portal = cleanup.enter_context(start_blocking_portal())
        cleanup.callback(self._portal.call, self._client.close)
        self.close = weakref.finalize(self, cleanup.close)
        self.model = self._portal.call(self._find_model, options.model)

    def generate(
        self, request: Request[Prompt], check: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Completion]]:
        """Each row's completion. A new request starts only once an earlier one's has been taken, and `check` passes.

        A `RunError` from `check` or from the server is raised after the requests in flight, which are paid for.
        """
        seeds = noise.below(request.keys, 2**30).tolist()
        waiting = list(request.prompts)[::-1]
        running: dict[Future[Completion], int] = {}
        failure: RunError | None = None
        try:
            while running or (waiting and not failure):
                try:
                    while waiting and not failure and len(running) < self.options.concurrency:
                        check()
                        row = waiting.pop()
                        arguments = (request.prompts[row], request.temperature, seeds[row])
                        running[self._portal.start_task_soon(self._complete, *arguments)] = row
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        row = running.pop(future)
                        yield row, future.result()
                        self._count(future.result())
                except RunError as error:
                    failure = failure or error
        finally:
            for future in running:
                future.cancel()
        if failure:
            raise failure

    def _count(self, completion: Completion) -> None:
        self._failures = self._failures + 1 if completion.error else 0
        if self._failures >= _MOST_FAILURES:
            self._failures = 0
            raise RunError(f"{_MOST_FAILURES} requests in a row to {self.url} failed: {completion.error}")

    async def _complete(self, prompt: Prompt, temperature: float, seed: int) -> Completion:
        """The reply to one prompt, or the error that remains after the retries."""
        field = self._length_field
        chat = self.api == "chat"
        body: dict[str, Any] = {"model": self.model, "temperature": temperature, "seed": seed, field: self.max_tokens}
        body |= self.fields | {"messages" if chat else "prompt": prompt}
        body = {name: value for name, value in body.items() if name not in self.options.omit.split("+")}
        start = time.monotonic()
        try:
            # The client's own method for /completions is deprecated, but servers of base models live by it.
            response = await self._client.post(
                "/chat/completions" if chat else "/completions", body=body, cast_to=object
            )
            return self._read(response)._replace(seconds=time.monotonic() - start)
        except self._openai.OpenAIError as error:
            status = getattr(error, "status_code", None)
            if status == 400 and chat and field == "max_tokens" and "max_completion_tokens" in str(error):
                self._length_field = "max_completion_tokens"  # Reasoning models take only this, many servers not.
                return await self._complete(prompt, temperature, seed)
            if getattr(error, "code", None) in _REFUSALS:
                return Completion("", "refusal")
            if status in _HOPELESS:
                raise RunError(f"{self.url} refuses the request: {self._describe(error)}") from None
            return Completion("", "error", error=self._describe(error))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # The client does not validate bodies.
            return Completion("", "error", error="the server's response holds no completion")

    def _read(self, response: Any) -> Completion:
        usage = response.get("usage") or {}
        counts: dict[str, Any] = {name: int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")}
        choice = {} if response.get("error") else response["choices"][0]
        finish = str(choice.get("finish_reason")).lower()
        if (error := response.get("error") or choice.get("error")) or finish == "error":
            return Completion("", "error", error=self._describe(error or "the server reported an error"), **counts)
        message = choice["message"] if self.api == "chat" else {"content": choice["text"]}
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        refusal = message.get("refusal") or "".join(part.get("refusal") or "" for part in parts)
        text = "".join(part["text"] for part in parts if part.get("type") in ("text", "output_text"))
        if refusal or finish in _REFUSALS:
            return Completion(self._redact(refusal or text), "refusal", **counts)
        return Completion(self._redact(text), "length" if finish in ("length", "max_tokens") else "stop", **counts)

    async def _find_model(self, given: str | None) -> str:
        """Asking for the list of models also shows, before any work, whether the server is there."""
        try:
            names = [each.id for each in (await self._client.with_options(max_retries=1).models.list()).data]
        except (self._openai.APIConnectionError, self._openai.AuthenticationError) as error:
            raise InputError(f"cannot use the endpoint {self.url}: {self._describe(error)}") from None
        except (self._openai.OpenAIError, AttributeError, TypeError, ValueError):  # Not every server has a list.
            names = []
        if not given and len(names) != 1:
            offer = f"; it offers {self._redact(', '.join(map(str, names[:5])))}" if names else ""
            raise InputError(f"name the model, as in {self.url},model=NAME{offer}")
        return given or names[0]

    def _describe(self, error: object) -> str:
        status = getattr(error, "status_code", None)
        text = str(error).removeprefix(f"Error code: {status} - ")
        return printable(self._redact(f"HTTP {status}: {text}" if status else text))[:300]

    def _redact(self, text: str) -> str:
        # A short placeholder such as `x` is no secret, and would be found in moves.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


@cache
def warn_of_stranger(host: str) -> None:
    """Say, once for each host, that the default key is going to one that is neither OpenAI's nor this machine."""
    local = host == "localhost" or host.endswith(".localhost")
    with suppress(ValueError):
        local = ip_address(host).is_loopback or ip_address(host).is_unspecified
    if not local and not f".{host}".endswith(".openai.com"):
        logging.getLogger("llmenv").warning(
            "The key in OPENAI_API_KEY is being sent to %s, which is not OpenAI. Name another with key_env=NAME.", host
        )


def _bounded_client(seconds: float) -> Any:
    """An HTTP client whose timeout bounds a whole request. The usual one starts again with each byte."""
    import httpx2
    import openai

    class Client(openai.DefaultAsyncHttpxClient):
        async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
            options["stream"] = False
            try:
                async with asyncio.timeout(seconds):
                    return await super().send(request, **options)
            except TimeoutError:
                raise httpx2.ReadTimeout("the reply took too long", request=request) from None

    return Client()


def _field(name: str, value: str) -> Any:
    """A request field's value: JSON if it reads as that, and otherwise text."""
    if _SECRET.fullmatch(name):  # Its value is not shown.
        raise InputError(f"unknown option {quote(name)}: put a key in OPENAI_API_KEY, or name a variable with key_env")
    if meant := get_close_matches(name, EndpointOptions.model_fields, 1, 0.85):
        raise InputError(f"unknown option {quote(name)}: did you mean {meant[0]}?")
    try:
        return json.loads(value)
    except ValueError:
        return value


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
