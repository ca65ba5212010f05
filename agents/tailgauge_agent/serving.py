"""What both long-running programs need: ports, an HTTP server, a state folder and a clean stop."""

import asyncio
import errno
import fcntl
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.private_files import open_private
from tailgauge_agent.tls import Tls

STOP_GRACE_SECONDS = 5
_STOP_DEADLINE_SECONDS = 30


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_to_dial(host: str, port: int, scheme: str = "http") -> str:
    """Of a server on this machine."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://{authority(host, port)}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Claim a port, or any free one for 0. `flag` is the option with which the user can choose another."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(1024)
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise TailgaugeError(
                f"port {port} is already in use on {host}; choose another with {flag}"
            ) from None
        reason = getattr(error, "strerror", None) or error
        raise TailgaugeError(f"cannot listen on {authority(host, port)}: {reason}") from None
    return listener


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def is_exposed(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def release(listener: socket.socket) -> int:
    """Give up a claimed port to a server that binds for itself, and return its number."""
    with listener:
        return port_of(listener)


@contextmanager
def serve_http(
    app: ASGIApp, listener: socket.socket, tls: Tls | None = None, plain: socket.socket | None = None
) -> Iterator[None]:
    """`plain` is a second listener, which never has TLS."""
    servers = {listener: _http_server(app, tls)} | ({plain: _http_server(app, None)} if plain else {})

    async def serve() -> None:
        await asyncio.gather(*(server.serve([one]) for one, server in servers.items()))

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="http", daemon=True)
    thread.start()
    while thread.is_alive() and not all(server.started for server in servers.values()):
        time.sleep(0.01)
    try:
        yield
    finally:
        for server in servers.values():
            server.should_exit = True
        thread.join(2 * STOP_GRACE_SECONDS)


def _http_server(app: ASGIApp, tls: Tls | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        http="h11",  # It limits the size of headers, and httptools does not.
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=STOP_GRACE_SECONDS,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    return uvicorn.Server(config)


@contextmanager
def background(name: str, loop: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `loop` in a thread, and set its event on the way out. One that hangs does not block the exit."""
    stop = threading.Event()
    thread = threading.Thread(target=loop, args=(stop,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(STOP_GRACE_SECONDS)


@contextmanager
def own_folder(folder: Path, flag: str) -> Iterator[None]:
    """Make the folder and keep other processes out of it. The kernel frees the lock when we die."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = open_private(folder / "lock")
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise TailgaugeError(
            f"cannot use the folder {folder}: {reason}; choose another with {flag}"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TailgaugeError(
                f"{folder} is already in use; stop its owner or choose another {flag}"
            ) from None
        yield


def user_data_folder(name: str) -> Path:
    try:
        return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / name
    except RuntimeError:
        raise TailgaugeError("this user has no home folder; set HOME or XDG_DATA_HOME") from None


@contextmanager
def until_stopped(name: str) -> Iterator[None]:
    """End the block quietly on Ctrl-C, SIGTERM or a closed terminal, letting its clean-up finish."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Respect nohup.
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        # A second signal must not cut the clean-up short, and a clean-up that hangs must not keep us.
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        deadline = threading.Timer(_STOP_DEADLINE_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    def not_swallowed(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python ignores what is raised in a fork handler or a finalizer, so it is raised again."""
        if unraisable.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGTERM, interrupt)
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = not_swallowed
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        print(f"{name} stopped.", flush=True)


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("tailgauge", "tailgauge_agent"):
        logging.getLogger(package).setLevel(logging.INFO)
