"""The OTLP trace service over gRPC."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import unquote

import grpc

from tailgauge_agent.credentials import DeniedError, NoTokenError
from tailgauge_agent.errors import BadPayloadError, TailgaugeError, TooLargeError, UnavailableError
from tailgauge_agent.otlp.admission import Admission
from tailgauge_agent.otlp.bodies import MAX_BODY_BYTES
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import Accept, Delivery, Peer, Screen
from tailgauge_agent.serving import STOP_GRACE_SECONDS, authority
from tailgauge_agent.tls import Tls

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"

_WORKING = 4  # Only these have a whole body in memory.
_ADMITTED = 32
_WINDOW_BYTES = 2**20
_REFUSING = 4  # Threads that are always free to turn a call away.
_WAIT_SECONDS = 3  # An exporter has 10 s for all its tries.


@contextmanager
def serve_grpc(
    host: str,
    port: int,
    accept: Accept,
    tls: Tls | None = None,
    admit: Callable[[str], None] | None = None,
    admission: Admission | None = None,
    screen: Screen | None = None,
) -> Iterator[None]:
    """`admit` gets the `authorization` header before the body is read, and raises to refuse the call."""
    turn = (admission or Admission()).turn
    # gRPC's own cap answers RESOURCE_EXHAUSTED, on which exporters drop their spans.
    admitted, working = threading.Semaphore(_ADMITTED), threading.Semaphore(_WORKING)
    # Always the same few threads, as the allocator keeps for each thread what that has freed.
    workers = ThreadPoolExecutor(_WORKING, thread_name_prefix="grpc work")

    # Parsing here, not in gRPC, answers bad bytes with INVALID_ARGUMENT instead of INTERNAL.
    def work(accept: Accept, bodies: Iterator[bytes], peer: Peer | None) -> bytes:
        if (body := next(bodies, None)) is None:
            raise BadPayloadError("the call had no message that could be read")
        with turn(len(body), time.monotonic()):  # Before parsing, which takes most of the memory.
            return accept(Delivery(export_from_protobuf(body), body, False, peer)).SerializeToString()

    def export(bodies: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        try:
            with _one_of(admitted, 0):
                if admit:
                    admit(_authorization(context))
                peer = _peer(context)
                accept_call = screen(_authorization(context), peer) if screen else accept
                with _one_of(working, _WAIT_SECONDS):
                    return workers.submit(work, accept_call, bodies, peer).result()
        except NoTokenError as error:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except DeniedError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except TooLargeError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except BadPayloadError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except UnavailableError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    # On the wire a unary call is a stream of one message. A unary handler would read it first.
    handler = grpc.method_handlers_generic_handler(
        SERVICE, {"Export": grpc.stream_unary_rpc_method_handler(export)}
    )
    # gRPC shares ports by default, and a second server would silently get half of the spans.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    options += [("grpc.max_concurrent_streams", _ADMITTED)]
    # Left to itself, gRPC widens the window until the calls that wait have sent their whole bodies.
    options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", _WINDOW_BYTES)]
    with workers, ThreadPoolExecutor(_ADMITTED + _REFUSING, thread_name_prefix="grpc") as threads:
        server = grpc.server(threads, handlers=[handler], options=options)
        try:
            if tls:
                pair = tls.key.read_bytes(), tls.certificate.read_bytes()
                server.add_secure_port(authority(host, port), grpc.ssl_server_credentials([pair]))
            else:
                server.add_insecure_port(authority(host, port))
        except RuntimeError:
            raise TailgaugeError(f"cannot listen on {authority(host, port)} for OTLP over gRPC") from None
        server.start()
        try:
            yield
        finally:
            server.stop(STOP_GRACE_SECONDS).wait()


@contextmanager
def _one_of(places: threading.Semaphore, wait_seconds: float) -> Iterator[None]:
    if not places.acquire(timeout=wait_seconds):
        raise UnavailableError("too many calls are under way; send it again")
    try:
        yield
    finally:
        places.release()


def _authorization(context: grpc.ServicerContext) -> str:
    return next((str(value) for key, value in context.invocation_metadata() if key == "authorization"), "")


def _peer(context: grpc.ServicerContext) -> Peer | None:
    """From "ipv4:127.0.0.1:50000" or "ipv6:%5B::1%5D:50000"."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return (host.strip("[]"), int(port)) if port.isdecimal() else None
