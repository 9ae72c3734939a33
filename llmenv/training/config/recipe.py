"""Reading recipes, and laying overrides over them."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llmenv.common.errors import InputError
from llmenv.common.files.text import open_text
from llmenv.common.options import ENDGAMES, option_types
from llmenv.prompting.options import upgrade_prompt
from llmenv.training.config.settings import FORMAT_VERSION, TrainConfig

BUILT_IN = Path(__file__).parents[1] / "recipes"
MAX_CHARACTERS = 100_000
_BUDGETS = ("minutes", "iterations")
_CHAT_OPTIONS = "prompt.chat_options."
_FILES = ("positions.file", "warmup.file", "evaluation.puzzles")
_SHARES = ("random_share", "random_plies", "greedy_share", "winning_share", "endgame_share", "mate_share", "stages")
_FILE_PLIES = (0, 200)  # Later positions can outgrow a model's context in a transcript.


def built_in() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any]) -> TrainConfig:
    """The settings of a built-in recipe or a TOML file, with dotted `overrides` such as `ppo.lr`."""
    if str(recipe) in built_in():
        base, own = _built_in(str(recipe)), {}
    elif Path(recipe).expanduser().exists() or Path(recipe).suffix:
        own = _read(Path(recipe).expanduser())
        own = _zero_as_unset(own) if own.get("format_version") == 1 else own
        unbased = "base" not in own and Path(recipe).expanduser().resolve().parent == BUILT_IN.resolve()
        base = {} if unbased else _built_in(own.pop("base", "moves"), recipe)
    else:
        raise InputError(f"unknown recipe {str(recipe)!r}: give a TOML file or one of {', '.join(built_in())}")
    stated = own | flatten(overrides)
    if stated.get("positions.file"):  # The file replaces the base's mix of starts.
        base = {key: value for key, value in base.items() if key.removeprefix("positions.") not in _SHARES}
        if not stated.get("positions.random_share"):  # Random play keeps the plies that suit the base.
            base["positions.plies"] = _FILE_PLIES
    if stated.get("prompt.format") and "prompt.format" not in base:  # It replaces the base's own prompt.
        base = {key: value for key, value in base.items() if not key.startswith("prompt.")}
    return _settings(_overlay(base, own), overrides, str(recipe))


def validate(values: Mapping[str, Any], overrides: Mapping[str, Any], source: str) -> TrainConfig:
    """A stored run's settings, from the dotted `values` in `source`. Version 1 keeps the prompts that it had."""
    if values.get("format_version") != 1:
        return _settings(values, overrides, source)
    from llmenv.policies.lm.loading import read_card

    config = _settings(_zero_as_unset(values), _zero_as_unset(overrides), source)
    prompt, model = config.prompt, config.model
    usual = read_card(model.name).format if model.name and prompt.template else model.format
    return config.model_copy(update={"prompt": prompt.model_copy(update=upgrade_prompt(prompt.given(), usual))})


def _zero_as_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    """In version 1, `prompt.reasoning = 0` keeps the format's budget."""
    return {**values, "prompt.reasoning": None} if values.get("prompt.reasoning") == 0 else dict(values)


def _settings(values: Mapping[str, Any], overrides: Mapping[str, Any], source: str) -> TrainConfig:
    version = values.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{source} has format version {version}, which needs a newer llmenv")
    overrides = _absolute(flatten(overrides), Path())
    merged, known = _overlay(values, overrides), _setting_types()
    nested: dict[str, Any] = {}
    chat_options = {}

    def bad(key: str, message: str) -> InputError:
        return InputError(message if key in overrides else f"{source}: {message}")

    for key, value in merged.items():
        if key.startswith(_CHAT_OPTIONS):
            chat_options[key.removeprefix(_CHAT_OPTIONS)] = value
        elif key not in known:
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            hint = f" (did you mean {' or '.join(close)}?)" if close else ""
            raise bad(key, f"unknown setting {key!r}{hint}")
        elif isinstance(value, bool) and bool not in known[key]:
            raise bad(key, f"{key} cannot be true or false")
        else:
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
    if chat_options:
        nested.setdefault("prompt", {})["chat_options"] = chat_options
    try:
        return TrainConfig(**nested).model_copy(update={"format_version": FORMAT_VERSION})
    except ValidationError as error:
        # Each type that a setting may have reports a fault, and the deepest is from the type that was meant.
        first = error.errors()[0]["loc"][:2]
        problem = max((each for each in error.errors() if each["loc"][:2] == first), key=lambda each: len(each["loc"]))
    key, cause = ".".join(map(str, problem["loc"][:2])), problem["msg"].removeprefix("Value error, ")
    if key == "positions.stages" and len(problem["loc"]) > 3:
        raise bad(key, f"stage {int(problem['loc'][2]) + 1} of {key}: {problem['loc'][3]}: {cause}")
    secret = isinstance(problem.get("ctx", {}).get("error"), InputError)
    shown = f"{key} = {merged[key]!r}" if key in merged and not secret else key
    raise bad(key, f"{shown}: {cause}" if key else cause)


def _setting_types(kind: type[BaseModel] = TrainConfig, prefix: str = "") -> dict[str, tuple[Any, ...]]:
    """The types that each dotted key takes."""
    types: dict[str, tuple[Any, ...]] = {}
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            types |= _setting_types(type(field.default), f"{name}.")
        else:
            types[prefix + (field.alias or name)] = option_types(field)
    return types


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value` from the command line. The value is TOML, or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes key=value, not {text!r}")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    return key, value if _setting_types().get(key) == (str,) and not isinstance(parsed, str) else parsed


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _read(path: Path) -> dict[str, Any]:
    content = ""
    with open_text(path) as text:
        for _, line in text.lines():
            content += line
            if len(content) > MAX_CHARACTERS:
                raise InputError(f"{path}: a recipe has at most {MAX_CHARACTERS:,} characters")
    try:
        values = _absolute(flatten(tomllib.loads(content)), path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    if not values:
        raise InputError(f"{path}: the recipe is empty")
    return values


def _built_in(name: object, source: str | Path = "") -> dict[str, Any]:
    name = "games" if name == "strong" else name  # Its name in version 1.
    if name not in built_in():
        raise InputError(f"{source}: base must be one of {', '.join(built_in())}, not {name!r}")
    values = _read(BUILT_IN / f"{name}.toml")
    return _overlay(_built_in(values.pop("base")), values) if "base" in values else values


def _overlay(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A new budget replaces one of either kind, a single opponent replaces a list, and none ends whole games."""
    replaced = [*_BUDGETS] if any(overrides.get(key) is not None for key in _BUDGETS) else []
    if any(overrides.get(key, values.get(key)) != values.get(key) for key in ("env.opponent", "env.opponents")):
        replaced += ["env.opponents", "env.weights"]
    if overrides.get("env.opponent") == "none":
        replaced.append("env.max_moves")
    return {key: value for key, value in values.items() if key not in replaced} | dict(overrides)


def _absolute(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths made absolute, so that a run can be resumed from anywhere."""
    values = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    for key in (*_FILES, "generator.folder", "model.name"):
        if values.get(key) and isinstance(values[key], str) and (key, values[key]) != ("evaluation.puzzles", ENDGAMES):
            path = folder / Path(values[key]).expanduser()
            if key != "model.name" or path.is_dir():
                values[key] = str(path.resolve())
    return values
