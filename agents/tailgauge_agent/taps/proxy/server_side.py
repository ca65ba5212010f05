"""Hands the events of an upstream connection to its passage."""

import asyncio
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailgauge_agent.taps.proxy.passage import Passage


class ServerSide(asyncio.Protocol):
    def __init__(self, passage: "Passage") -> None:
        self._passage = passage

    def connection_made(self, transport: Any) -> None:
        self._passage.server_connected(transport)

    def data_received(self, data: bytes) -> None:
        self._passage.server_sent(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._passage.server_left(error)

    def pause_writing(self) -> None:
        self._passage.server_is_full(True)

    def resume_writing(self) -> None:
        self._passage.server_is_full(False)
