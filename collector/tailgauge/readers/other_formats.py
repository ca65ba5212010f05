"""Names the kinds of file that people have at hand and that tailgauge does not read, with what to do instead.

Each description follows a file's name in a message.
"""

import re
from collections.abc import Sequence
from typing import Any

from tailgauge.readers.benchmarks.values import as_list, get_nested

OTHER_FORMAT = "record in a format that is not read"  # The reason for a `Skip`.

_SAVE_AS_CSV = "save it as CSV, with one request in each row"
_GIVE_SPANS = "export the traces as OTLP, or from Tempo or Jaeger as JSON"
_RECORD_GPUS = (
    "record a log with `nvidia-smi --query-gpu=timestamp,uuid,utilization.gpu,power.draw --format=csv -l 1`"
)
_NO_REQUESTS = "which has no single requests"
_RECORD_METRICS = "read their history with --prometheus URL, or record them with `tailgauge-agent record`"

# Matched at the start of a file.
_BINARY_FORMATS = {
    # The OpenTelemetry Collector's file exporter compresses each record separately, after its length.
    rb"(....)?\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it or use gzip",
    rb"BZh\d": "is compressed with bzip2; unpack it or use gzip",
    rb"\xfd7zXZ": "is compressed with xz; unpack it or use gzip",
    rb"\x04\x22\x4d\x18": "is compressed with lz4; unpack it or use gzip",
    rb"PK\x03\x04": "is compressed with zip; save a workbook as CSV, or unpack it",
    rb"7z\xbc\xaf": "is a 7-Zip archive; unpack it",
    rb".{257}ustar(\x00|  \x00)": "is a tar archive; unpack it, and give the files in it",
    rb"PAR1[\x00-\x1f]": f"is a Parquet file; {_SAVE_AS_CSV}",
    rb"ARROW1\x00": f"is an Arrow or Feather file; {_SAVE_AS_CSV}",
    rb"\xd0\xcf\x11\xe0": f"is an Excel workbook or another Office file; {_SAVE_AS_CSV}",
    rb"SQLite format 3": f"is an SQLite database; {_SAVE_AS_CSV}",
    rb"\x80[\x02-\x05]": f"is a Python pickle; {_SAVE_AS_CSV}",
    rb"\x93NUMPY|\x89HDF": f"is a NumPy or HDF5 file; {_SAVE_AS_CSV}",
    rb"%PDF-": "is a PDF document; give the data from which it was made",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "is an image; give the data from which it was made",
    rb"\xd4\xc3\xb2\xa1|\x0a\x0d\x0d\x0a.{4}\x4d\x3c": "is a packet capture; time the requests with the tap",
}
# Searched for in a file's first lines. The first match decides.
_TEXT_FORMATS = {
    r"\A<[\s\S]*nvidia_smi_log|\A<nvidia_smi_log": f"is the XML of `nvidia-smi -q -x`; {_RECORD_GPUS}",
    r"\A<[\s\S]*<title>Load certificate": "is the page of a certificate; give the JSON file beside it",
    r"(?i)\A(<[?!][^>]*>\s*)*<(!doctype html|html|head|body|table|div|a href)": (
        "is an HTML page; give the data behind it, and if you downloaded it, check the address and the login"
    ),
    r"\A<(\?xml|[\w:]+[^<>]*>)": f"is XML; {_SAVE_AS_CSV}",
    r"\Aversion https://git-lfs": "is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    r"^\| NVIDIA-SMI \d": f"is nvidia-smi's table of one moment; {_RECORD_GPUS}",
    r"^=+NVSMI LOG=+": f"is the report of `nvidia-smi -q`; {_RECORD_GPUS}",
    r"^# ?(Date +)?(Time +)?gpu +pid ": f"is a log of `nvidia-smi pmon`, by process; {_RECORD_GPUS}",
    r"# ?Entity +[A-Z][A-Z0-9]+\b": (
        "is a log of `dcgmi dmon` with text before its rows, or without a known field;"
        " record one with `dcgmi dmon -e 1001,1002,1005,1009,1010`"
    ),
    r"^# (HELP|TYPE) [\w:]+ |\A[A-Za-z]+[_:][\w:]+(\{.*\})? [-+\d.eE]+( \d+)?$": (
        f"is Prometheus metrics of one moment, which show no latency over time; {_RECORD_METRICS}"
    ),
    r"^=+ Serving Benchmark Result =+": (
        "is a benchmark's printed summary; give the file that vLLM writes with --save-result --save-detailed,"
        " or SGLang with --output-details"
    ),
    r"\A(event: .*\n)?data: [{\[]": "is a streamed response, without times; time the requests with the tap",
    r"\A(---\n|#.*\n)*(apiVersion: |[\w-]+:\n(- )?[\w-]+:( |\n))": "is YAML, and not data",
    r"\A(#.*\n)*\[\[?[\w.-]+\]\]?\n(#.*\n)*[\w-]+ ?= ?": "is a config file; give it with --config",
}
# Each is true of most lines of such a file, and never of a table's header.
_LOG_LINE = re.compile(
    r"[^,;\t]{0,60}(,\d{3})?[^,;\t]{0,40}(?<![^\s\[=)])(?i:DEBUG|INFO|WARN(ING)?|ERROR)(?=[ \]:])"
    r'|\S+ \S+ \S+ \[[^\]]+\] "[A-Z]+ '  # A web server's access log.
    r"|\[\d{4}-\d\d-\d\d[ T][\d:.,]+[^\]]*\] |[IWE]\d{4} \d\d:\d\d:\d\d"
)
_SMI_ROW = re.compile(
    r"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}, |(.*, )?(GPU-[0-9a-f]{8}-|\d[\d.]* (%|W|MiB|MHz)(,|$))"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x10-\x19]")
_MAX_SEARCHED_CHARACTERS = 2000  # Of each line.


def describe_binary_format(head: bytes) -> str | None:
    """Says what a file is, if its first bytes show a format that is not read."""
    return next((text for magic, text in _BINARY_FORMATS.items() if re.match(magic, head, re.DOTALL)), None)


def describe_text_format(first_lines: Sequence[str]) -> str | None:
    """Says what a file is, if its first lines that are not blank show a format that is not read."""
    lines = [line[:_MAX_SEARCHED_CHARACTERS] for line in first_lines]
    head = "\n".join(lines)
    for pattern, description in _TEXT_FORMATS.items():
        if re.search(pattern, head, re.MULTILINE):
            return description
    if lines and all(map(_SMI_ROW.match, lines)):
        return (
            "looks like an nvidia-smi table without its headings; record it without `noheader`, or add them"
        )
    if (
        lines
        and _LOG_LINE.match(lines[0])
        and 2 * sum(bool(_LOG_LINE.match(line)) for line in lines) > len(lines)
    ):
        return "is a log; give the engine's spans, or extract a CSV file with one request in each row"
    return None


def describe_unknown_format(first_lines: Sequence[str]) -> str:
    """Says what can be said of a file that nothing has recognized."""
    if any(map(_CONTROL_CHARACTER.search, first_lines)):
        return "is binary data of no kind that is known"
    if any(map(_LOG_LINE.match, first_lines)):
        return "is a log"
    return "is text of no kind that is known"


def describe_json_format(document: dict[str, Any]) -> str | None:
    """Says what a JSON object is, if its keys show a format that is not read."""
    keys = document.keys()
    if {"traceId", "id"} <= keys and keys & {"localEndpoint", "binaryAnnotations", "annotations", "tags"}:
        return f"is a span in Zipkin's format; {_GIVE_SPANS}"
    if get_nested(document, "context", "span_id") and "parent_id" in keys:
        return f"is a span as OpenTelemetry's console exporter prints it; {_GIVE_SPANS}"
    if "resource_spans" in keys:
        return "is OTLP with protobuf's field names; save it with OTLP's JSON names, such as resourceSpans"
    if any(get_nested(trace, "traceID") for trace in as_list(document.get("traces"))):
        return "is the result of a search in Tempo, without whole spans; fetch each trace from /api/traces/ID"
    if any(get_nested(summary, "rootOperationName") for summary in as_list(document.get("summaries"))):
        return "is Jaeger's list of traces, without their spans; run the same query on /api/v3/traces"
    is_jaeger_error = get_nested(document, "error", "httpCode") and len(keys) == 1
    if is_jaeger_error or ({"data", "total", "errors"} <= keys and not document["data"]):
        return "is a reply of Jaeger's that holds no trace; check the query and its time range"
    if get_nested(document, "log", "entries") is not None:
        return "is a browser's HAR file, which has no times of tokens; time the requests with the tap"
    if get_nested(document, "data", "resultType") == "streams":
        return "is a reply of Loki's; extract a CSV file with one request in each row"
    if "traceEvents" in keys:
        return f"is a profiler's trace in Chrome's format, {_NO_REQUESTS}; give the engine's spans"
    if document.get("type") in ("Point", "Metric") and {"metric", "data"} <= keys:
        return f"is k6's output, with one metric in each line; {_SAVE_AS_CSV}"
    if "panels" in keys or get_nested(document, "dashboard", "panels"):
        return "is a Grafana dashboard, without its data; download a panel's rows as CSV"
    if "nbformat" in keys:
        return "is a Jupyter notebook; give the data that it reads"
    if {"deployments", "incidents"} <= keys:
        return "is a summary that tailgauge printed; give the files from which it was made"
    return None
