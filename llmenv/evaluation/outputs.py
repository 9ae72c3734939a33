"""Checks output paths before an evaluation starts."""

import os
from collections.abc import Sequence
from pathlib import Path

from llmenv.common.errors import InputError
from llmenv.common.files.protected import check_unprotected
from llmenv.common.files.text import FilePath

_MODEL_FILES = ("*config.json", "*.safetensors", "tokenizer*", "llmenv.json", "metrics.jsonl", "model/*")


def check_outputs(outputs: Sequence[FilePath | None], inputs: Sequence[object], folder: Path | None = None) -> None:
    """Refuse an output that cannot be written, or would replace an input, another output or a file of a run.

    `folder` is where this evaluation is to keep its own files.
    """
    taken = [Path(each) for each in inputs if isinstance(each, str | os.PathLike) and os.path.exists(each)]  # noqa: PTH110
    taken += [file for folder in taken for pattern in _MODEL_FILES for file in folder.glob(pattern)]
    paths = [Path(each) for each in outputs if each is not None]
    made = {folder.resolve(), *folder.resolve().parents} if folder else set()
    for number, path in enumerate(paths):
        try:
            existed = path.exists()
            if existed and any(path.samefile(each) for each in taken):
                raise InputError(f"{path} is an input of this evaluation: write to another file")
            check_unprotected(path, folder)
            if path.resolve() in [each.resolve() for each in paths[:number]]:
                raise InputError(f"{path} is named for two outputs")
            if path.resolve() in made:
                raise InputError(f"cannot write {path}: it is a folder of this run")
            if path.parent.resolve() in made and not path.parent.resolve().exists():
                continue
            if not path.is_fifo():  # Its reader would take the test for the end.
                path.open("a").close()
            if not existed:
                path.resolve().unlink()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
