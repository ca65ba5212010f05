"""Builds the labels that say what an engine runs, by which the collector tells a rollout from a restart.

`config` is a short hash of everything that can change the engine's speed: its kind, version, model and flags.
It must be the same for identical replicas and across restarts, so ports, paths and the like are left out.
A change to what is hashed makes every running engine look redeployed. The labels `version`, `image` and
`settings` name the difference between two hashes, as far as that gives away no secret.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tailgauge_agent.shared.engines.registry import ALL_FLAG_SYNONYMS
from tailgauge_agent.shared.engines.series import ScrapedSample
from tailgauge_agent.shared.engines.settings import describe_flags, describe_values, format_settings
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES, CACHE_SETTING_LABELS, VLLM
from tailgauge_agent.shared.url_secrets import redact_secrets

_DIGEST_CHARACTERS = 12
# Other engines' stored hashes lack the version. The collector sees their upgrades by the label `version`.
_KINDS_WITH_HASHED_VERSION = (VLLM.name,)
_MAX_MODEL_CHARACTERS = 200

_UNKNOWN_MODEL = "undefined"  # Older builds of TensorRT-LLM call every model this.
_MODEL_FLAG = "model"
_SERVED_NAME_FLAG = "served-model-name"
_FLAG_START = re.compile(r"--?[A-Za-z]")  # The letter rules out a negative number.
# A setting with one of these words in its name does not affect speed, or differs between identical replicas.
_IGNORED_SETTING = re.compile(
    r"\b(host|ports?|ip|addr|address|url|endpoint|uds|root-path|allowed|allow-credentials"
    r"|keys?|secret|password|(hf|api|auth|access)-token|hft|ssl"
    r"|otlp|traces?|metrics|log|logs|logging|verbose|verbosity"
    r"|(node|kv|parallel|start)-rank|engine-id|gpu-ids?|main-gpu|device(-ids)?|seed|download-dir)\b"
)
_HUB_MODEL_NAME = re.compile(r"\w[\w.-]*/[\w.:-]+(?<!\.gguf)")  # Such as "meta-llama/Llama-3.1-8B".
_URL_SCHEME_OR_QUERY = re.compile(r"^\w+://|\?.*")
_SECRET_FLAG = re.compile(r"(key|secret|password|token|hft)$")
_VERSION = re.compile(r"\w[\w.+-]{0,63}")
# What Kubernetes adds to a workload's name: a ReplicaSet's hash and five random characters, all from an
# alphabet without vowels, or a StatefulSet's ordinal. Before the last five, it cuts a name to 58 characters.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_POD_NAME_SUFFIX = re.compile(
    rf"(-{_RANDOM}{{6,10}})?-{_RANDOM}{{5}}$|-\d{{1,4}}$|(-{_RANDOM}{{0,10}})?{_RANDOM}{{5}}(?<=^.{{63}})$"
)


class _ParsedFlag(NamedTuple):
    name: str  # Without its dashes, and in its common spelling.
    values: list[str]
    may_be_secret: bool = False  # It stands where a secret was due, which may itself begin with a dash.


def build_identity_labels(
    kind_name: str, arguments: Sequence[str] | None, samples: Sequence[ScrapedSample], version: str | None
) -> dict[str, str]:
    """Returns the labels `model`, `config`, `version` and `settings`, as far as they are known.

    `arguments` are those after the engine's launcher. `version` is "" for an engine that tells none. None
    means unknown, and there is no `config` while anything that it hashes is unknown.
    """
    exported_model = _find_exported_model(samples)
    flags = _parse_flags(arguments or (), exported_model)
    first_values = {flag.name: flag.values[0] for flag in flags if flag.values}
    model = _strip_path(
        exported_model or first_values.get(_SERVED_NAME_FLAG) or first_values.get(_MODEL_FLAG, "")
    )
    labels = {"model": model[:_MAX_MODEL_CHARACTERS]} if model else {}
    if version and _VERSION.fullmatch(version):
        labels["version"] = version
    if arguments is None or (version is None and kind_name in _KINDS_WITH_HASHED_VERSION):
        return labels

    settings = [
        (flag.name, [_normalize_value(value) for value in flag.values])
        for flag in flags
        if _affects_speed(flag.name)
    ]
    cache_labels = next((sample.labels for sample in samples if sample.name == CACHE_INFO_SERIES), {})
    cache_settings = [cache_labels.get(label) for label in CACHE_SETTING_LABELS]
    hashed_version = version if kind_name in _KINDS_WITH_HASHED_VERSION else ""
    labels["config"] = _compute_digest([kind_name, hashed_version, model, settings, cache_settings])

    shown_flags = [
        (flag.name, [_parse_object(value) for value in flag.values if value != "--"])
        for flag in flags
        if _affects_speed(flag.name) and not flag.may_be_secret
    ]
    if settings_text := format_settings(_describe_cache(cache_labels) | describe_flags(shown_flags)):
        labels["settings"] = settings_text
    return labels


def build_exported_identity(
    kind_name: str, model: str | None, image: str | None = None, cache_labels: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Returns `model`, `config`, `image` and `settings` for an engine that only a Prometheus has seen.

    `model` is its label `model_name`, and `cache_labels` are those of `CACHE_INFO_SERIES`. There is no
    `config` without the image, because any restart may then have changed the engine.
    """
    labels = {}
    if model and model != _UNKNOWN_MODEL:
        labels["model"] = _strip_path(model)[:_MAX_MODEL_CHARACTERS]
    settings = _describe_cache(cache_labels or {})
    if settings and (settings_text := format_settings(settings)):
        labels["settings"] = settings_text
    if image:
        labels["image"] = redact_secrets(image)
        labels["config"] = _compute_digest([kind_name, labels])
    return labels


def derive_deployment_name(
    kind_name: str,
    model: str | None,
    pod: str | None = None,
    namespace: str | None = None,
    workload: str | None = None,
) -> str:
    """Returns a name for the deployment of an engine that nobody has named, the same for all its replicas.

    In Kubernetes it is the pod's workload, which outlasts a change of model. Elsewhere it is the model.
    Unless `workload` is given, the pod's name shows it.
    """
    if not pod:
        return _strip_path(model or "")[:_MAX_MODEL_CHARACTERS] or kind_name
    workload = workload or _POD_NAME_SUFFIX.sub("", pod) or pod
    return f"{namespace}/{workload}" if namespace and namespace != "default" else workload


def _compute_digest(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _describe_cache(cache_labels: Mapping[str, str]) -> dict[str, str]:
    return {
        label: describe_values(label, [cache_labels[label]])
        for label in CACHE_SETTING_LABELS
        if label in cache_labels
    }


def _parse_object(value: str) -> object:
    """Returns the speed-related part of a JSON object, and any other value as it is."""
    parsed = _normalize_value(value)
    return parsed if isinstance(parsed, dict) else value


def _find_exported_model(samples: Sequence[ScrapedSample]) -> str:
    """Returns the model that the engine's series name, or "" if they name none or several."""
    models = {sample.labels.get("model_name", "") for sample in samples} - {"", _UNKNOWN_MODEL}
    return models.pop() if len(models) == 1 else ""


def _parse_flags(arguments: Sequence[str], exported_model: str) -> list[_ParsedFlag]:
    """Returns the flags, sorted by name. A model that is given as a positional argument becomes a flag.

    The repeats of one flag keep their order, since the last one may win.
    """
    positional_arguments: list[str] = []
    flags: list[_ParsedFlag] = []
    for word in arguments:
        if _FLAG_START.match(word):
            name, equals_sign, value = word.lstrip("-").partition("=")
            name = name.replace("_", "-")
            may_be_secret = bool(flags and not flags[-1].values and _SECRET_FLAG.search(flags[-1].name))
            values = [value] if equals_sign else []
            flags.append(_ParsedFlag(ALL_FLAG_SYNONYMS.get(name, name), values, may_be_secret))
        elif flags:
            flags[-1].values.append(word)
        else:
            positional_arguments.append(word)

    if not positional_arguments and all(flag.name != _MODEL_FLAG for flag in flags):
        # A positional model that follows a flag looks like that flag's last value. Such a value may be a
        # secret, so it is taken for the model only if the engine itself exports that name.
        for flag in flags:
            if flag.values[-1:] == [exported_model] and flag.name != _SERVED_NAME_FLAG:
                positional_arguments = [flag.values.pop()]
                break
    if positional_arguments:
        flags.append(_ParsedFlag(_MODEL_FLAG, positional_arguments))
    return sorted(flags, key=lambda flag: flag.name)


def _affects_speed(setting_name: str) -> bool:
    return not _IGNORED_SETTING.search(setting_name.replace("_", "-"))


def _normalize_value(value: str) -> object:
    """Returns one form for all spellings of a number or of JSON, without what is particular to a node."""
    try:
        return json.loads(value, object_hook=_drop_ignored_settings)
    except (ValueError, RecursionError):
        return _strip_path(value)


def _drop_ignored_settings(settings: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if _affects_speed(name)}


def _strip_path(name: str) -> str:
    """Returns the last part of a path or a URL, without any secrets. A model hub's name stays whole."""
    if _HUB_MODEL_NAME.fullmatch(name):
        return name
    path = _URL_SCHEME_OR_QUERY.sub("", redact_secrets(name))
    return path.rstrip("/").rpartition("/")[2]
