"""An engine's `model` and `config` labels, which tell a redeploy from a restart."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from tailgauge_agent.redaction import redact_secrets
from tailgauge_agent.sources.prometheus import Sample

CACHE_INFO = "vllm:cache_config_info"
# Its other labels, such as the number of blocks, follow the memory that was free at the start.
_CACHE_SETTINGS = (
    *("block_size", "cache_dtype", "enable_prefix_caching"),
    *("gpu_memory_utilization", "cpu_offload_gb"),
)
_DIGEST_CHARACTERS = 12
_MAX_NAME_CHARACTERS = 200

_FLAG = re.compile(r"--?[A-Za-z]")  # Not a negative number.
_SYNONYMS = {
    "tp": "tensor-parallel-size",
    "tp-size": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "pp-size": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dp-size": "data-parallel-size",
    "q": "quantization",
    "m": "model",
    "model-path": "model",
    "hf": "model",
    "hf-repo": "model",
    "alias": "served-model-name",
}
# Words in the names of settings that do not set speed, or that differ between identical replicas.
_NOT_SPEED = re.compile(
    r"\b(host|ports?|ip|addr|address|url|endpoint|uds|root-path|allowed|allow-credentials"
    r"|keys?|secret|password|(hf|api|auth|access)-token|hft|ssl"
    r"|otlp|traces?|metrics|log|logs|logging|verbose|verbosity"
    r"|(node|kv|parallel|start)-rank|engine-id|gpu-ids?|main-gpu|device(-ids)?|seed|download-dir)\b"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.:-]+(?<!\.gguf)")

Flags = list[tuple[str, list[str]]]


def identity_labels(
    kind: str, arguments: Sequence[str] | None, samples: Sequence[Sample], version: str | None
) -> dict[str, str]:
    """`arguments` follow the launcher, and `version` may be empty. With either None there is no digest."""
    names = {sample.labels.get("model_name", "") for sample in samples} - {"", "undefined"}
    exported = names.pop() if len(names) == 1 else ""
    flags = _flags(arguments or (), exported)
    given = {flag: values[0] for flag, values in flags if values}
    model = _without_path(exported or given.get("served-model-name") or given.get("model", ""))
    labels = {"model": model[:_MAX_NAME_CHARACTERS]} if model else {}
    if arguments is None or version is None:
        return labels
    settings = [(flag, list(map(_plain, values))) for flag, values in flags if _sets_speed(flag)]
    cache = next((sample.labels for sample in samples if sample.name == CACHE_INFO), {})
    facts = [kind, version, model, settings, [cache.get(name) for name in _CACHE_SETTINGS]]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return labels | {"config": digest[:_DIGEST_CHARACTERS]}


def _flags(arguments: Sequence[str], exported_model: str) -> Flags:
    """Sorted by name. Repeats of one flag keep their order, since the last may win."""
    positional: list[str] = []
    flags: Flags = []
    for word in arguments:
        if _FLAG.match(word):
            flag, equals, value = word.lstrip("-").partition("=")
            flag = flag.replace("_", "-")
            flags.append((_SYNONYMS.get(flag, flag), [value] if equals else []))
        else:
            (flags[-1][1] if flags else positional).append(word)
    if not positional and all(flag != "model" for flag, _ in flags):
        # After a flag, only the engine's own word tells the model from a value, which may be a secret.
        for flag, values in flags:
            if values[-1:] == [exported_model] and flag != "served-model-name":
                positional = [values.pop()]
                break
    return sorted(flags + [("model", positional)] * bool(positional), key=lambda pair: pair[0])


def _sets_speed(name: str) -> bool:
    return not _NOT_SPEED.search(name.replace("_", "-"))


def _plain(value: str) -> object:
    """One form for every spelling of a number or of JSON, without what is particular to a node."""
    with suppress(ValueError, RecursionError):
        return json.loads(
            value, object_hook=lambda table: {key: one for key, one in table.items() if _sets_speed(key)}
        )
    return _without_path(value)


def _without_path(name: str) -> str:
    if _HUB_NAME.fullmatch(name):
        return name
    return re.sub(r"^\w+://|\?.*", "", redact_secrets(name)).rstrip("/").rpartition("/")[2]
