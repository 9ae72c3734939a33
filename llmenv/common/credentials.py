"""Finds secrets in text that would be saved or shown, and decides which servers get the OpenAI key."""

import json
import os
import re
from urllib.parse import urlsplit

KEY_FIELD = "{key}"
"""Stands for the key in the path of an endpoint's URL."""

_SECRET_NAME = re.compile(
    r"""
    (?: key | token | secret | passw(?:or)?d | passphrase | credential | authori[sz]ation | authentication | cookie
      | bearer | signature | (?<![a-z])(?: keys | secrets | credentials | cookies | o?auth | pass | pwd? | pat | sig
      | jwt | headers? )
    ) [\W_\d]* (?:id|value)? \Z
    """,
    re.VERBOSE,
)
# Fields of real servers and chat templates whose names end as a secret's does.
_PLAIN_NAME = re.compile(
    r"cache_key|token_id|(?<![a-z])(?:[be]os|eo[mt]|pad|unk|sep|cls|mask|stop|start|end|image|max|min|new)_token"
)
_NAMED_VALUE = re.compile(
    r"""(?<![\w-]) (?: --?([\w-]++) \s++ | ([\w-]++) \\?["']? \s*+ [=:] (?![:=]) \s*+ ) (?=(\S{1,200}))""", re.VERBOSE
)
_KNOWN_KEY = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?: (?:sk|pk|xai|pplx|nvapi|csk|glpat)-[\w-]{12,} | (?:hf|gsk|ghp|gho|github_pat|r8|fw|lip|sk)_[A-Za-z0-9]{16,}\w*
      | AIza[\w-]{30,} | AKIA[A-Z0-9]{16} | eyJ[\w-]{8,}\.[\w.-]+ | Bearer\s+\S+ )
    """,
    re.VERBOSE,
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
_USERINFO = re.compile(r"(?<=//)[^\s/]*@|(?<![^\s/])[^\s/:]+:[^\s/]*@|\?[^\s?=]*=\S*")
# Lower-case ids are left alone: providers put account numbers in their paths.
_PATH_KEY = re.compile(
    r"(?:(?<=/key/)|(?<=/token/))[^/\s]+|(?<=/)(?=[\w-]*[A-Z])(?=[\w-]*\d)(?=[\w-]*[A-Za-z0-9]{20})[\w-]+"
)


def is_secret(name: str, value: object) -> bool:
    """Whether an option holds a secret, by its name, by a name inside its value, or by the look of its value."""
    value = value if isinstance(value, str) else json.dumps(value, default=str)
    if _names_secret(name, value) or hide_secrets(value) != value or hide_secrets(name) != name:
        return True
    may_look_random = name.lower().endswith(("model", "key_env", "file", "path")) or value.startswith("/")
    return not may_look_random and bool(_RANDOM.search(value))


def hide_secrets(text: str) -> str:
    """A URL, command or value, with `{key}` in place of each secret. A URL loses its password and its query."""
    for secret in environment_secrets():
        text = text.replace(secret, KEY_FIELD)
    if re.search(r":[/\d]|@", text):
        text = _USERINFO.sub("", text)
    if re.search(r"://|:\d+/", text):
        text = _PATH_KEY.sub(KEY_FIELD, text)
    for match in reversed(list(_NAMED_VALUE.finditer(text))):
        if _names_secret(match[1] or match[2], match[3]):
            text = text[: match.start(3)] + KEY_FIELD + text[match.end(3) :]
    return _KNOWN_KEY.sub(KEY_FIELD, text)


def environment_secrets() -> list[str]:
    """The values of environment variables that are named like secrets, except for paths and short words."""
    values = [value.strip() for name, value in os.environ.items() if _names_secret(name, value)]
    return [value for value in values if len(value) >= 12 and not value.startswith("/")]


def gets_openai_key(url: str) -> bool:
    """Whether a URL is OpenAI's over https, or has the scheme, host and port of `OPENAI_BASE_URL`."""
    try:
        scheme, host, port = own = _origin(url)
        if (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com"):
            return True
        return bool(host) and own == _origin(os.environ.get("OPENAI_BASE_URL", "").strip())
    except ValueError:
        return False


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _names_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()
    switch = value.lower().rstrip(",}") in ("true", "false", "null", "none")
    return bool(_SECRET_NAME.search(words)) and not (switch or _PLAIN_NAME.search(words))
