"""The errors that llmenv raises on purpose."""


class InputError(ValueError):
    """A file, position, model or setting is unusable. The message is one line, with cause and place."""


class RunError(RuntimeError):
    """Work that had started cannot go on: an engine died, the disk filled, a loss is not finite."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends an evaluation as Ctrl-C does."""
