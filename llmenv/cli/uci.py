"""Run a model or another player as a UCI engine, for chess GUIs and lichess-bot."""

import argparse
import os

from llmenv.cli.options import add_live_options, read_prompt
from llmenv.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_live_options(parser)


def run(args: argparse.Namespace) -> None:
    from llmenv.games.chess.uci.server import MoveSource, UciEngine

    def load() -> MoveSource:
        from llmenv.playing.searcher import Searcher  # It imports torch, which a GUI's handshake cannot wait for.

        return Searcher(args.player, args.temperature, args.seed, device=args.device, **read_prompt(args))

    if not 0 <= args.temperature <= 2:
        raise InputError(f"--temperature must be between 0 and 2, not {args.temperature}")
    # Whatever a library prints, even from C, goes to stderr: the protocol has stdout to itself.
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as protocol:
        os.dup2(2, 1)
        # Unbuffered, because Python cannot exit while a thread waits inside the buffer of `sys.stdin`.
        lines = (line.decode("utf-8-sig", "replace") for line in os.fdopen(0, "rb", buffering=0, closefd=False))
        engine = UciEngine(load, protocol, temperature=args.temperature, seed=args.seed)
        engine.serve(lines)
