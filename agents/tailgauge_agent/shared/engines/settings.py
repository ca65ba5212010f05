"""Chooses what an engine's label `settings` may show of its flags, so that a rollout can be named.

A command line can hold secrets anywhere, so this works by an allow-list. A number or a boolean is shown, and
so is one word for a setting that is listed here. Any other value stays on the node.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tailgauge_agent.shared.protocol import MAX_LIST_LABEL_CHARACTERS

HIDDEN_VALUE = "(hidden)"
NO_VALUE = ""  # That of a flag which stands alone.

# Anything else that begins with a dash may really be a value.
_FLAG_NAME = re.compile(r"[a-z][a-z0-9]{0,19}(-[a-z0-9]{1,20}){0,9}|O[0-3]")
_JSON_KEY = re.compile(r"[a-z]{1,20}(_[a-z]{1,20}){0,7}")
# With one of these words in a setting's name, not even a number is shown. Those of the last line also occur
# in harmless names, such as `--moe-token-dispatch-backend`, so they count only at the end.
_SENSITIVE_NAME = re.compile(
    r"\b(api-?keys?|auth\w*|bearer|cert\w*|cookies?|credentials?|otp|pass(wd|word|phrase|code)s?|pwd?|secrets?"
    r"|(access|api|session)-(codes?|tokens?))\b"
    r"|\b(account|env|headers?|id|licen[sc]e|pass|pin|salt|sign\w*|token|user\w*)$"
)
_HARMLESS_VALUE = re.compile(r"-?(\d{0,9}\.)?\d{1,9}(e-?\d{1,2})?[kmg]?|true|false|none|auto", re.I | re.A)
# The settings whose value is one of the engine's own words, by how their names end.
_CHOICE_SETTING = re.compile(
    r"\b(dtype|quantization|backend|policy|algorithm|algo|method|mode|impl|load-format|parser|runner"
    r"|kv-connector|kv-role|cache-type-[kv]|flash-attn)$"
)
_CHOICE = re.compile(r"[A-Za-z][A-Za-z0-9]{0,23}([_-][A-Za-z0-9]{1,12}){0,4}")
_MODEL_SETTING = re.compile(r"(^|\.|\bdraft-)model(-path)?$")
_HUB_NAME_OR_PATH = re.compile(r"(?P<hub>\w[\w.-]{0,95}/[\w.-]{1,96})|[\w./-]*?(?P<file>[\w.-]{1,96})/?")
_REVISION = re.compile(r"[0-9a-f]{7,40}|main|v\d[\d.]{0,12}")
# The flags whose JSON has the engine's own keys. In any other, a key may be a secret too.
_JSON_FLAGS = (
    "speculative-config",
    "compilation-config",
    "attention-config",
    "kv-transfer-config",
    "structured-outputs-config",
    "eplb-config",
    "limit-mm-per-prompt",
)
_MAX_VALUES = 16


def describe_flags(flags: Iterable[tuple[str, Sequence[object]]]) -> dict[str, str]:
    """Returns what may be shown of each flag, by its name with dashes. The last of its repeats wins.

    A flag is its name without dashes, and its values as text. A JSON object is given as a dict.
    """
    settings: dict[str, str] = {}
    for name, values in flags:
        settings |= dict(_describe_flag(name, values))
    return settings


def describe_values(setting_name: str, values: Sequence[object]) -> str:
    """Returns a setting's values as text, or `HIDDEN_VALUE` unless all of them are safe to show."""
    name = setting_name.replace("_", "-")
    if not values:
        return NO_VALUE
    if _SENSITIVE_NAME.search(name) or len(values) > _MAX_VALUES:
        return HIDDEN_VALUE
    texts = [_describe_value(name, value) for value in values]
    return HIDDEN_VALUE if HIDDEN_VALUE in texts else " ".join(texts)


def format_settings(settings: Mapping[str, str]) -> str | None:
    """Returns the label `settings`, or None if it would be too long. A part would show false changes."""
    text = json.dumps(settings, sort_keys=True, separators=(",", ":"))
    return text if len(text) <= MAX_LIST_LABEL_CHARACTERS else None


def parse_settings(text: str | None) -> dict[str, str] | None:
    """Returns the settings in a label, or None if it is absent or malformed."""
    try:
        settings = json.loads(text or "")
    except (ValueError, RecursionError):
        return None
    if not isinstance(settings, dict):
        return None
    texts = (*settings, *settings.values())
    return settings if all(isinstance(text, str) and text.isprintable() for text in texts) else None


def _describe_flag(name: str, values: Sequence[object]) -> Iterator[tuple[str, str]]:
    flag, _, key = name.partition(".")  # vLLM takes one key of a JSON flag as `--flag.key value`.
    if not _FLAG_NAME.fullmatch(flag):
        return
    dashed_flag = f"-{flag}" if len(flag) <= 2 else f"--{flag}"
    if flag in _JSON_FLAGS and (key or (len(values) == 1 and isinstance(values[0], dict))):
        fields = values[0] if not key and isinstance(values[0], dict) else {key.replace("-", "_"): values}
        for field, value in fields.items():
            if _JSON_KEY.fullmatch(field):
                field_values = value if isinstance(value, list) else [value]
                yield f"{dashed_flag}.{field}", describe_values(f"{flag}.{field}", field_values)
    else:
        yield dashed_flag, HIDDEN_VALUE if key else describe_values(flag, values)


def _describe_value(setting_name: str, value: object) -> str:
    if isinstance(value, dict | list):
        return HIDDEN_VALUE
    text = value if isinstance(value, str) else json.dumps(value)
    if _HARMLESS_VALUE.fullmatch(text) or value is None:
        return text
    if _CHOICE_SETTING.search(setting_name) and _CHOICE.fullmatch(text):
        return text
    if setting_name.endswith("revision") and _REVISION.fullmatch(text):
        return text[:12]
    if _MODEL_SETTING.search(setting_name) and (match := _HUB_NAME_OR_PATH.fullmatch(text)):
        return match["hub"] or match["file"]
    return HIDDEN_VALUE
