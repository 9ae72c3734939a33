"""The text env behind OpenEnv's server."""

import socket
import sys
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from llmenv.common.errors import InputError
from llmenv.integrations.pool import EnvPool

MAX_CHARACTERS = 100_000
"""In a reply."""
MAX_BYTES = 2**21
"""In a message on the wire, where a character can take twelve."""


class TextAction(Action):
    text: str = Field(description=f"The model's reply, of at most {MAX_CHARACTERS:,} characters")


class TextObservation(Observation):
    messages: list[dict[str, str]]
    info: dict[str, Any]
    terminated: bool = False
    truncated: bool = False


class TextEnvironment(Environment):
    """One client's game."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, pool: EnvPool) -> None:
        super().__init__()
        self._game = pool.open()
        self._state = State()

    async def reset_async(
        self, seed: int | None = None, episode_id: str | None = None, **others: Any
    ) -> TextObservation:
        if others:
            raise InputError(f"a reset has no option {min(others)!r}")
        messages, info = await self._game.reset(seed)
        self._state = State(episode_id=_encodable(str(episode_id or uuid4())))
        return TextObservation(messages=messages, info=info)

    async def step_async(self, action: TextAction, timeout_s: float | None = None, **_: Any) -> TextObservation:
        if len(action.text) > MAX_CHARACTERS:
            raise InputError(f"a reply has at most {MAX_CHARACTERS:,} characters, not {len(action.text):,}")
        messages, reward, terminated, truncated, info = await self._game.step(_encodable(action.text))
        self._state.step_count += 1
        ends = {"done": terminated or truncated, "terminated": terminated, "truncated": truncated}
        return TextObservation(messages=messages, info=info, reward=reward, **ends)

    def reset(self, *_: Any, **__: Any) -> TextObservation:
        raise TypeError("games share their steps, so they must be awaited: use reset_async and step_async")

    step = reset

    @property
    def state(self) -> State:
        return self._state

    def close(self) -> None:
        self._game.close()


def _encodable(text: str) -> str:
    """JSON can bring a lone surrogate, as from a reply cut within an emoji. UTF-8 cannot send it back."""
    return text.encode(errors="replace").decode()


class RefuseWebPages:
    """Middleware that answers 403 to the scripts of web pages, which can reach any server that their browser can."""

    def __init__(self, app: ASGIApp, host: str) -> None:
        self.app = app
        self.names = {"localhost", host.lower()}
        self.loopback = host in ("localhost", "::1") or host.startswith("127.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._allows(Headers(scope=scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            detail = "requests from web pages are refused, and so are host names other than localhost and --host"
            await JSONResponse({"detail": detail}, 403)(scope, receive, send)

    def _allows(self, headers: Headers) -> bool:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is None:  # Browsers send one with all that can play. Workers on a network may use any name.
            return not self.loopback or self._is_own(host)
        return origin in (f"http://{host}", f"https://{host}") and self._is_own(host)

    def _is_own(self, host: str) -> bool:
        """Whether a Host header is an address or one of our names. A page can point any other name here, by DNS."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self.names or ip_address(name) is not None
        except ValueError:
            return False


def make_app(max_games: int, host: str = "127.0.0.1", **options: Any) -> FastAPI:
    """A server for `max_games` clients at once, which will listen on `host`. The options are those of `TextEnv`."""
    pool = EnvPool(max_games, **options)
    app = create_fastapi_app(lambda: TextEnvironment(pool), TextAction, TextObservation, max_games, env_name="llmenv")

    @app.exception_handler(InputError)
    async def explain(_: Request, error: InputError) -> Response:
        return JSONResponse({"detail": f"{error}. A game lasts only within a WebSocket session, at /ws"}, 400)

    @app.middleware("http")
    async def limit(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_BYTES:
            return JSONResponse({"detail": f"a request must state its length, of at most {MAX_BYTES:,} bytes"}, 413)
        return await proceed(request)

    app.add_middleware(RefuseWebPages, host=host)
    return app


def serve(host: str, port: int, max_games: int, **options: Any) -> None:
    app = make_app(max_games, host, **options)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    address = f"[{host}]" if ":" in host else host
    port = listener.getsockname()[1]
    print(f"Serving up to {max_games} games at http://{address}:{port}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, ws_max_size=MAX_BYTES, log_level="warning")).run([listener])
