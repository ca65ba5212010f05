"""The OTLP trace service over gRPC."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import unquote

import grpc

from tailgauge_agent.errors import BadPayloadError, TailgaugeError, UnavailableError
from tailgauge_agent.otlp.bodies import MAX_BODY_BYTES
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import Delivery, ExportReply
from tailgauge_agent.serving import STOP_GRACE_SECONDS, authority

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


@contextmanager
def serve_grpc(host: str, port: int, accept: Callable[[Delivery], ExportReply]) -> Iterator[None]:
    # Parsing here, not in gRPC, answers bad bytes with INVALID_ARGUMENT instead of INTERNAL.
    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return accept(
                Delivery(export_from_protobuf(body), body, False, _peer(context))
            ).SerializeToString()
        except BadPayloadError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except UnavailableError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    handler = grpc.method_handlers_generic_handler(
        SERVICE, {"Export": grpc.unary_unary_rpc_method_handler(export)}
    )
    # gRPC shares ports by default, and a second server would silently get half of the spans.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    with ThreadPoolExecutor(4, thread_name_prefix="grpc") as threads:
        server = grpc.server(threads, handlers=[handler], options=options)
        try:
            server.add_insecure_port(authority(host, port))
        except RuntimeError:
            raise TailgaugeError(f"cannot listen on {authority(host, port)} for OTLP over gRPC") from None
        server.start()
        try:
            yield
        finally:
            server.stop(STOP_GRACE_SECONDS).wait()


def _peer(context: grpc.ServicerContext) -> tuple[str, int] | None:
    """From "ipv4:127.0.0.1:50000" or "ipv6:%5B::1%5D:50000"."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return (host.strip("[]"), int(port)) if port.isdecimal() else None
