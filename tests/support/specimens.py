"""Small, sound inputs with some of everything in them, for fuzzing to start from."""

import io
import json
import zipfile

from tailgauge.model.bundles import MANIFEST_FILE, SAMPLES_FILE, SPANS_FILE, Manifest
from tailgauge_agent.protocol import GAP_TOKENS_KEY, GAPS_SPAN
from tailgauge_agent.taps.gaps import GapHistogram, encoded_list
from tests.support.payloads import T0, at, batch, document, other_span, series, span
from tests.support.scenes import incidents_of, scene


def _every_dialect():
    gaps = [0.01, 0.02]
    timed = {"gen_ai.latency.time_to_first_token": 0.5, "gen_ai.usage.completion_tokens": 11}
    sglang = other_span(" Req abcdef12", timed | {"module": "sglang::request", "rid": "abcdef12"})
    thread = other_span("Scheduler [TP 0] (host:1a2b3c4d | pid:7)", {"pid": 7, "tp_rank": 0}, within=sglang)
    forward = other_span("decode_forward", {}, 0.5, within=thread)
    triton = other_span("InferRequest", {})
    queued = [{"name": "QUEUE_START", "timeUnixNano": str(T0 * 10**9)}]
    model = other_span("m", {"triton.model_name": "llm"}, within=triton, events=queued)
    chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 11}
    outer = other_span("chat m", chat | {"http.response.status_code": 200}, kind=3, status={"code": 1})
    return [
        span(extra={"gen_ai.request.id": "r1", "tailgauge.tenant": "acme"}),
        *(sglang, thread, forward, other_span("prefill_waiting", {}, 0, 0.1, within=thread)),
        *(
            other_span("decode_loop", {"decode_ct": n}, 0.5 + n / 4, 0.75 + n / 4, within=forward)
            for n in (0, 1)
        ),
        *(
            triton,
            model,
            other_span("compute", {}, 0.4, within=model, events=[queued[0] | {"name": "COMPUTE_START"}]),
        ),
        *(
            outer,
            other_span("chat m", chat | {"gen_ai.response.time_to_first_chunk": 0.2}, 0.1, within=outer),
        ),
        other_span(
            "http-request", {"model": "m", "ttft_ms": "41.2", "avg_itl_ms": "9.5", "output_tokens": "30"}
        ),
        other_span("tailgauge.request", timed | {"tailgauge.token_gap_seconds": encoded_list(gaps)}),
        other_span(
            GAPS_SPAN, {"tailgauge.token_gap_histogram": GapHistogram(gaps).encoded(), GAP_TOKENS_KEY: 2}
        ),
    ]


SPANS = document(_every_dialect(), {"host.name": "gpu-07", "tailgauge.gpus": "GPU-a", "k8s.pod.name": "p"})
SAMPLES = batch(
    series(
        "gpu",
        "GPU-a",
        [0, 1],
        {"index": "0", "hbm_peak_bytes_per_second": "3e12"},
        hbm_bytes_per_second=1e12,
        clock_event_reasons=4,
    ),
    series("process", "7:1", [0, 1], {"pid": "7", "gpu": "GPU-a", "deployment": "chat"}, cpu_cores=[1, None]),
    series("host", "host", [0, 11], {"cpus": "8"}, cpu_busy_ratio=0.5, clock_offset_seconds=0.1),
    series("engine", "e", [0, 1], {"deployment": "chat"}, requests_running=2, requests_finished_per_second=1),
)


def bundle_files():
    """Each holds one JSON value."""
    [incident] = incidents_of(*scene(150, start=100, gpu_share_lost=0.5))
    manifest = {"made_by": "tailgauge", "made_at": at(200), "rows_from": at(0), "rows_to": at(150)}
    manifest |= {"pseudonyms": True, "instance": None, "clock_offset_seconds": 0.1, "incident": incident}
    manifest |= {
        "replica": {"deployment": "chat", "node": "gpu-07"},
        "gpus": [],
        "baselines": [],
        "siblings": [],
    }
    return {
        MANIFEST_FILE: Manifest.model_validate(manifest).model_dump_json().encode(),
        SPANS_FILE: json.dumps(document([span(T0 + 1), span(T0 + 2)], {"host.name": "gpu-07"})).encode(),
        SAMPLES_FILE: json.dumps(SAMPLES).encode(),
    }


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
