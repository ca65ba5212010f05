"""The OTLP trace service over gRPC."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tailgauge_agent.errors import BadPayloadError, TailgaugeError, UnavailableError
from tailgauge_agent.otlp.bodies import MAX_BODY_BYTES
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import Export, ExportReply
from tailgauge_agent.serving import STOP_GRACE_SECONDS, authority

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


@contextmanager
def serve_grpc(host: str, port: int, accept: Callable[[Export], ExportReply]) -> Iterator[None]:
    # Parsing here, not in gRPC, answers bad bytes with INVALID_ARGUMENT instead of INTERNAL.
    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return accept(export_from_protobuf(body)).SerializeToString()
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
