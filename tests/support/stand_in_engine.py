"""Looks like `vllm serve` when run under that name: a metrics page of vLLM's size, and idle workers.

Each line on its input is the URL of an OTLP receiver, to which it sends one span as vLLM 0.11 would.
More resource attributes may follow it, as JSON.
"""

import argparse
import http.server
import json
import os
import sys
import threading
import time

LABELS = 'engine="0",model_name="stand-in"'
HISTOGRAMS = "".join(
    f'vllm:histogram_{number}_seconds_bucket{{{LABELS},le="{edge}.0"}} 123456.0\n'
    for number in range(20)
    for edge in range(22)
)
THREADS_PER_WORKER = 60
BEGAN = time.monotonic()


class Metrics(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        seconds = time.monotonic() - BEGAN
        values = {"num_requests_running": 7, "num_requests_waiting": 2, "kv_cache_usage_perc": 0.25}
        values |= {"generation_tokens_total": 500 * seconds, "prompt_tokens_total": 4000 * seconds}
        values |= {"prefix_cache_queries_total": 4000 * seconds, "prefix_cache_hits_total": 1000 * seconds}
        values |= {"request_success_total": 2 * seconds, "inter_token_latency_seconds_sum": 7 * seconds}
        values |= {"inter_token_latency_seconds_count": 500 * seconds}
        page = (
            "".join(f"vllm:{name}{{{LABELS}}} {value}\n" for name, value in values.items()) + HISTOGRAMS
        ).encode()
        if self.path == "/version":
            page = b'{"version": "0.11.0"}'
        self.send_response(200)
        self.send_header("Content-Length", len(page))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *_):
        pass


def start_worker(parent_gone, parent_end):
    if pid := os.fork():
        return pid
    os.close(parent_end)
    for _ in range(THREADS_PER_WORKER):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    os.read(parent_gone, 1)
    return os._exit(0)


def send_span(line, exporters):
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as Grpc
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as Http

    from tests.support.exporters import sdk_spans

    url, _, claims = line.partition(" ")
    exporters.append(
        Grpc(url.removeprefix("grpc://"), insecure=True) if url.startswith("grpc") else Http(url)
    )
    service = os.environ.get("OTEL_SERVICE_NAME", "unknown_service")
    return exporters[-1].export(
        sdk_spans(
            1, {"service.name": service} | json.loads(claims or "{}"), {"gen_ai.request.id": str(os.getpid())}
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("serve")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    pipe = os.pipe()
    workers = [start_worker(*pipe) for _ in range(arguments.workers)]
    server = http.server.ThreadingHTTPServer(("127.0.0.1", arguments.port), Metrics)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("workers", *workers, flush=True)
    exporters = []  # Kept, so that their connections stay open as an engine's do.
    for line in sys.stdin:
        print(send_span(line.strip(), exporters), flush=True)
