"""The options of an evaluation or a rating: how they are stored, and what may differ on resuming."""

import json
import os
import signal
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from llmenv.common.errors import InputError
from llmenv.common.options import ENDGAMES
from llmenv.games.player import BasePlayer
from llmenv.policies.language import LanguagePlayer
from llmenv.policies.remote import EndpointPlayer
from llmenv.prompting.options import upgrade_prompt
from llmenv.runs import fingerprints
from llmenv.runs.folder import RunFolder, say
from llmenv.runs.inputs import check_unchanged, file_digests
from llmenv.runs.journal import Journal
from llmenv.runs.resuming import check_consent, needing_consent, redacted, resume_hint, same_setting
from llmenv.runs.signals import handling, terminate

FORMAT_VERSION = 3
OPTIONS_FILE = "options.json"
_INPUTS = ("positions", "openings", "puzzles")
_OUTPUTS = ("report", "plot", "save_answers", "save_games")
_ADJUSTABLE = {"max_cost", "batch", "device", "progress", *_OUTPUTS}
_BUILT_IN = ("random", "greedy", "search")
_IN_PYTHON = "(given in Python)"
_VERSION_1_MAX_TOKENS = 1056  # The default for chat, which that version did not store.

Seats = Mapping[str, tuple[object, BasePlayer]]
"""By each player's name in the journal: what the user gave, and the player that it stands for."""


class RunOptions:
    """The options `given` to a `command`, laid over those in its folder. Until that closes, SIGTERM acts as Ctrl-C."""

    def __init__(self, command: str, folder: RunFolder, given: Mapping[str, Any]) -> None:
        self.command = command
        self.folder = folder
        self._directory = Path.cwd()
        self.first_version = folder.stored.get("first_version", folder.stored.get("format_version", FORMAT_VERSION))
        """The format version that the run was started in. It decides the prompts, samples, seeds and token limit."""
        self._as_named = self._resumed(given) if folder.resumed else given
        self.values = {
            name: self.located(value) if name in (*_INPUTS, "player", "players", "opponent") else value
            for name, value in self._as_named.items()
        }
        if not (self._directory / ENDGAMES).is_file():  # A folder of that name, such as a run's, is no input.
            self.values |= {name: ENDGAMES for name in _INPUTS if self._as_named.get(name) == ENDGAMES}
        if self.first_version == 1:
            self.values = upgrade_prompt(self.values, _trained_format(self.values.get("player")))
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            folder.enter_context(handling(terminate, signal.SIGTERM))

    def start(self, seats: Seats, max_cost: float | None, tasks: Mapping[str, str] | None = None) -> Journal:
        """Take the folder, store the options and open the journal. Without a folder, only an endpoint gets one.

        `tasks` has a digest of each task's questions, by its name.
        """
        folder = self.folder
        endpoints = {seat: player.endpoint for seat, (_, player) in seats.items() if isinstance(player, EndpointPlayer)}
        if not (folder.named or endpoints):
            return Journal(None, max_cost)
        setups = _stored_setups(folder.path, seats) if folder.resumed else {}
        for seat, endpoint in endpoints.items():
            if not folder.resumed:
                endpoint.check_temperature(self.values.get("temperature"))
            default = _VERSION_1_MAX_TOKENS if self.first_version == 1 else endpoint.max_tokens
            endpoint.max_tokens = setups.get(seat, {}).get("max_tokens", default)
        options = redacted(_as_json(self._as_named))
        stored = {"format_version": FORMAT_VERSION, "first_version": self.first_version, "command": self.command}
        stored |= {"directory": str(self._directory), "options": options}
        stored["fingerprints"] = self._fingerprints(seats, setups, tasks or {})
        folder.take(self.command)
        folder.write({OPTIONS_FILE: stored})
        journal = folder.enter_context(closing(Journal(folder.file("journal.jsonl"), max_cost)))
        again = needing_consent(options) | {name: options[name] for name in _OUTPUTS if options.get(name)}
        folder.resume_hint = resume_hint(self.command, folder.path, again, in_python=_IN_PYTHON in str(options))
        if endpoints:
            say(f"every reply is kept in {folder.path}; after a stop, {folder.resume_hint}")
        return journal

    def _resumed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        saved, path = self.folder.stored, self.folder.path
        try:
            newer, command = saved["format_version"] > FORMAT_VERSION, saved["command"]
            stored, self._directory = redacted(saved["options"]), Path(saved["directory"])
            saved["fingerprints"] = {**saved["fingerprints"]} if saved["format_version"] > 1 else None
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path / OPTIONS_FILE} is damaged, or needs a newer llmenv: {error!r}") from None
        if newer:
            raise InputError(f"{path} has format version {saved['format_version']}, which needs a newer llmenv")
        if command != self.command:
            raise InputError(f"{path} holds another kind of run: use llmenv {command} --resume")
        for name, value in redacted(_as_json(given)).items():
            if name not in _ADJUSTABLE and not same_setting(name, value, stored.get(name)):
                was = repr(stored[name]) if name in stored else "at its default"
                raise InputError(f"{name} is {was} in {path}, and cannot change on resuming")
        if missing := [name for name, value in stored.items() if _IN_PYTHON in str(value) and name not in given]:
            raise InputError(f"{path} was started with {missing[0]} given in Python: give the same")
        check_consent(command, path, stored | redacted(given), given)
        for name in _OUTPUTS:
            if stored.pop(name, None) and name not in given:
                say(f"--{name.replace('_', '-')} was not named again, so that output is only written in {path}")
        return stored | redacted(given)

    def _fingerprints(self, seats: Seats, setups: Mapping[str, Any], tasks: Mapping[str, str]) -> dict[str, str | None]:
        """Those of the players, the tasks and the input files. Refuses any that differ from the stored ones."""
        path = self.folder.path
        found = {seat: fingerprints.of_player(*each) for seat, each in seats.items()}
        found |= {f"task {name}": digest for name, digest in tasks.items()}
        for seat, (_, player) in seats.items():
            if isinstance(player, LanguagePlayer) and (prompts := player.renderer.fingerprint()):
                found[f"prompt of the {seat}"] = prompts
        found |= file_digests({name: self.values.get(name) for name in _INPUTS})
        if (before := self.folder.stored.get("fingerprints", found)) is None:  # Version 1 stored none.
            _check_file_times(path / OPTIONS_FILE, seats)
            before = found | {seat: setup["model"] for seat, setup in setups.items() if "model" in setup}
        names = {name: f"the {name} file" for name in _INPUTS} | {seat: f"the model of the {seat}" for seat in seats}
        check_unchanged(found, before, path, lambda name: names.get(name, f"the {name}"))
        return found

    def located(self, value: Any) -> Any:
        """A stored path, which is relative to where the run was started, as seen from here."""
        if type(value) in (list, tuple):  # A `Record` is a tuple too, but holds no path.
            return [self.located(each) for each in value]
        if self._directory == Path.cwd() or not isinstance(value, str | os.PathLike) or value in _BUILT_IN:
            return value
        return self._directory / value if os.path.exists(self._directory / value) else value  # noqa: PTH110


def _check_file_times(index: Path, seats: Seats) -> None:
    for given, _ in seats.values():
        for file in fingerprints.model_files(given):
            if file.stat().st_mtime > index.stat().st_mtime:
                raise InputError(f"{file} is newer than the run: start a new one, or touch {index} if it is a copy")


def _stored_setups(path: Path, seats: Seats) -> dict[str, Any]:
    """Each player's set-up in the folder's last result, if it has one."""
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        setup = json.loads((path / "result.json").read_text(encoding="utf-8"))["setup"]
        setups = setup["players"].values() if "players" in setup else [setup, setup.get("opponent", {})]
        return {seat: {**each} for seat, each in zip(seats, setups, strict=False)}
    return {}


def _trained_format(player: object) -> object:
    if not (isinstance(player, str | Path) and fingerprints.model_files(player)):
        return None
    from llmenv.policies.lm.loading import read_card

    return read_card(player).format


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(options, default=lambda v: os.fspath(v) if isinstance(v, os.PathLike) else _IN_PYTHON))
