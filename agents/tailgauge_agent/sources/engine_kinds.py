"""How each engine is launched, what it calls itself, and where it serves metrics."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    launchers: tuple[tuple[str, ...], ...] = ()  # A program or module, and the words that must follow it.
    worker_title: str | None = None
    service: str | None = None  # Its `service.name` unless told otherwise, if it has one of its own.
    ports: tuple[int, ...] = ()  # Where its metrics are by default.
    port_flags: tuple[str, ...] = ("--port",)
    metrics_path: str = "/metrics"
    metrics_hint: str = ""
    version_path: str | None = None  # Answers {"version": ...} without a key.


VLLM = Kind(
    "vllm",
    (
        ("vllm", "serve"),
        ("vllm.entrypoints.openai.api_server",),
        ("vllm.entrypoints.api_server",),
        ("vllm.entrypoints.cli.main", "serve"),
    ),
    worker_title="VLLM::",
    ports=(8000,),
    metrics_hint="drop --disable-log-stats",
    version_path="/version",
)
SGLANG = Kind(
    "sglang",
    (("sglang.launch_server",), ("sglang", "serve")),
    worker_title="sglang::",
    service="sglang",
    ports=(30000,),
    metrics_hint="start it with --enable-metrics",
)
TENSORRT = Kind(
    "tensorrt-llm",
    (("trtllm-serve",), ("tensorrt_llm.commands.serve",)),
    ports=(8000,),
    metrics_path="/prometheus/metrics",
    metrics_hint="set return_perf_metrics: true",
)
TRITON = Kind(
    "triton",
    (("tritonserver",),),
    service="triton-inference-server",
    ports=(8002,),
    port_flags=("--metrics-port",),
)
OLLAMA = Kind("ollama", (("ollama", "serve"), ("ollama", "start")), service="ollama", port_flags=())
LLAMA_CPP = Kind(
    "llama.cpp",
    (("llama-server",),),
    service="llama.cpp",
    ports=(8080, 9931),
    metrics_hint="start it with --metrics",
)
OTHER = Kind("other")  # Named in the config file.
KINDS = (VLLM, SGLANG, TENSORRT, TRITON, OLLAMA, LLAMA_CPP)

_PYTHON_FLAGS_WITH_VALUE = ("-X", "-W")


def is_python(program: str) -> bool:
    return PurePosixPath(program).name.startswith("python")


def launched_kind(arguments: Sequence[str]) -> Kind | None:
    return launch[0] if (launch := split_launch(arguments)) else None


def command_words(arguments: Sequence[str]) -> list[str]:
    """Returns a command line from its program's or module's name on, without a folder or Python's flags."""
    words = list(arguments)
    if is_python(words[0]):
        del words[0]
        while words and words[0].startswith("-"):
            del words[: 2 if words[0] in _PYTHON_FLAGS_WITH_VALUE else 1]
    return [words[0].rpartition("/")[2], *words[1:]] if words else []


def split_launch(arguments: Sequence[str]) -> tuple[Kind, list[str]] | None:
    """The engine that a command line starts, and the arguments after its launcher."""
    words = command_words(arguments)
    for kind in KINDS:
        for launcher in kind.launchers:
            if tuple(words[: len(launcher)]) == launcher:
                return kind, [word for word in words[len(launcher) :] if word]
    return None


def titled_kind(process_name: str) -> Kind | None:
    return next(
        (kind for kind in KINDS if kind.worker_title and process_name.startswith(kind.worker_title)), None
    )


def flag_value(arguments: Sequence[str], flags: Sequence[str]) -> str | None:
    """The last one given, as `--flag value` or `--flag=value`."""
    for position in reversed(range(len(arguments))):
        flag, equals, value = arguments[position].partition("=")
        if flag in flags:
            return value if equals else next(iter(arguments[position + 1 :]), None)
    return None
