"""What a replica runs, and the words for what has changed between two such setups."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from tailgauge_agent.shared.engines.settings import HIDDEN_VALUE, NO_VALUE, parse_settings
from tailgauge_agent.shared.protocol import ORIGIN_LABEL

_MAX_CHANGES_IN_A_PHRASE = 3
_SHORT_DIGEST_CHARACTERS = len("@sha256:") + 12  # As Docker shows an image's digest.
_MODEL_FLAG = "--model"
# vLLM reports these settings of its cache itself. Each is named only if its flag is not.
_FLAG_ENDINGS_BY_CACHE_SETTING = {
    "block_size": "-block-size",
    "cache_dtype": "-kv-cache-dtype",
    "enable_prefix_caching": "-enable-prefix-caching",
    "gpu_memory_utilization": "-gpu-memory-utilization",
    "cpu_offload_gb": "-cpu-offload-gb",
}


class ReplicaSetup(BaseModel):
    """What a replica was running. A baseline applies to one setup. None or empty means unknown."""

    model: str | None = None  # As its requests name it.
    engine_model: str | None = None  # As its metrics name it, which may be another spelling.
    version: str | None = None  # The engine's.
    image: str | None = None
    config: str | None = None  # A digest of the engine's configuration.
    settings: dict[str, str] | None = None  # As much of that configuration as may be shown.
    # The label `origin` of those two. The agent sees more than a Prometheus, so theirs cannot be compared.
    origin: str | None = None
    hardware: str | None = None  # The number and model of its GPUs.
    processes: list[str] = []  # The series ids of the engine's processes, which change at a restart.

    @classmethod
    def from_labels(cls, engine_labels: Mapping[str, str]) -> "ReplicaSetup":
        """Return what the labels of an engine's series show."""
        return cls(
            engine_model=engine_labels.get("model"),
            version=engine_labels.get("version"),
            image=engine_labels.get("image"),
            config=engine_labels.get("config"),
            settings=parse_settings(engine_labels.get("settings")),
            origin=engine_labels.get(ORIGIN_LABEL),
        )

    def differs_from(self, other: "ReplicaSetup") -> bool:
        """Whether the model, configuration or hardware is known to differ. An unknown value matches any."""
        names = ("model", "engine_model", "version", "image", "hardware")
        if any(_are_known_to_differ(getattr(self, name), getattr(other, name)) for name in names):
            return True
        if self.origin != other.origin:
            return False
        if self.config and other.config:
            return self.config != other.config
        return bool(self.settings and other.settings and _list_setting_changes(other.settings, self.settings))

    def is_continuation_of(self, earlier: "ReplicaSetup") -> bool:
        """Whether this is still the earlier setup, so that the earlier baseline still applies.

        Without a digest of the configuration on both sides, any restart may have changed it.
        """
        if self.differs_from(earlier):
            return False
        if self.config and earlier.config:
            return True
        # The agent and a Prometheus give one process different ids.
        are_processes_known = bool(self.processes and earlier.processes) and self.origin == earlier.origin
        has_restarted = are_processes_known and set(self.processes).isdisjoint(earlier.processes)
        return not has_restarted

    def fill_unknowns_from(self, earlier: "ReplicaSetup") -> "ReplicaSetup":
        """Return a copy in which each unknown field has the earlier setup's value."""
        fields = {name: value or getattr(earlier, name) for name, value in self}
        if self.origin != earlier.origin:
            source = self if self.config or self.settings or self.origin else earlier
            fields |= {"config": source.config, "settings": source.settings, "origin": source.origin}
        return ReplicaSetup(**fields)

    def list_changes_from(self, earlier: "ReplicaSetup") -> list[str]:
        """Return a phrase for each known difference, such as "--max-num-seqs 256 to 64"."""
        changes = []
        if _are_known_to_differ(earlier.engine_model, self.engine_model):
            changes.append(f"model {earlier.engine_model} to {self.engine_model}")
        elif _are_known_to_differ(earlier.model, self.model):
            changes.append(f"model {earlier.model} to {self.model}")
        shown_names = [_MODEL_FLAG] if changes else []
        if earlier.image and self.image and earlier.image != self.image:
            changes.append(_describe_image_change(earlier.image, self.image))
        elif _are_known_to_differ(earlier.version, self.version):
            changes.append(f"version {earlier.version} to {self.version}")
        if self.origin == earlier.origin:
            has_same_config = self.config and self.config == earlier.config
            if earlier.settings is not None and self.settings is not None and not has_same_config:
                changes += _list_setting_changes(earlier.settings, self.settings, shown_names)
            if not changes and _are_known_to_differ(earlier.config, self.config):
                changes.append(self._describe_unnamed_change(earlier))
        if _are_known_to_differ(earlier.hardware, self.hardware):
            changes.append(f"GPUs {earlier.hardware} to {self.hardware}")
        return changes

    @property
    def label(self) -> str:
        release = self.image or (self.version and f"version {self.version}")
        parts = [
            self.model or self.engine_model,
            release,
            self.config and f"configuration {self.config}",
            self.hardware,
        ]
        return ", ".join(filter(None, parts)) or "unknown setup"

    def _describe_unnamed_change(self, earlier: "ReplicaSetup") -> str:
        """Return what can be said if only the digests differ."""
        if earlier.settings is None or self.settings is None:
            return f"configuration {earlier.config} to {self.config}"
        hidden_names = [name for name, value in self.settings.items() if value == HIDDEN_VALUE]
        if not hidden_names:
            return "a setting that is not reported"
        candidates = " or ".join(hidden_names[:_MAX_CHANGES_IN_A_PHRASE])
        return f"a value that stays on the node, perhaps that of {candidates}"


def summarize_changes(changes: Sequence[str]) -> str:
    """Return the first few changes as one phrase."""
    phrase = ", ".join(changes[:_MAX_CHANGES_IN_A_PHRASE])
    other_count = len(changes) - _MAX_CHANGES_IN_A_PHRASE
    return f"{phrase} and {other_count} more" if other_count > 0 else phrase


def _are_known_to_differ(value: object, other_value: object) -> bool:
    return bool(value and other_value and value != other_value)


def _describe_image_change(before: str, after: str) -> str:
    """Return a phrase such as "image vllm-openai:v0.11.0 to v0.12.0", without what the two have in common."""
    old_folder, _, old_name = before.rpartition("/")
    new_folder, _, new_name = after.rpartition("/")
    if old_folder == new_folder:
        before, after = old_name, new_name
    before, after = _shorten_digest(before), _shorten_digest(after)
    repository, _, tag = after.partition(":")
    if old_folder == new_folder and "@" not in repository and before.startswith(f"{repository}:"):
        after = tag
    return f"image {before} to {after}"


def _shorten_digest(image: str) -> str:
    name, at_sign, digest = image.partition("@")
    return name + (at_sign + digest)[:_SHORT_DIGEST_CHARACTERS]


def _list_setting_changes(
    before: Mapping[str, str], after: Mapping[str, str], shown_names: Sequence[str] = ()
) -> list[str]:
    """Return a phrase for each setting that differs, other than those whose change has been shown."""
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    changes = []
    for name in names:
        flag_ending = _FLAG_ENDINGS_BY_CACHE_SETTING.get(name)
        if name in shown_names or (flag_ending and any(other.endswith(flag_ending) for other in names)):
            continue
        if name in before and name in after:
            changes.append(f"{name} {before[name] or 'on'} to {after[name] or 'on'}")
        elif not flag_ending:  # If only one release reports a setting, that is no change of it.
            verb, value = ("added", after[name]) if name in after else ("removed", before[name])
            changes.append(
                f"{name} {verb}" if value in (NO_VALUE, HIDDEN_VALUE) else f"{name} {value} {verb}"
            )
    return changes
