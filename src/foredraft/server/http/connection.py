"""uvicorn's HTTP connection, with timeouts for clients that stop sending headers or stop reading."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from foredraft.server import settings


class TimedConnection(H11Protocol):
    _headers_due: asyncio.TimerHandle | None = None
    _read_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # any unsent byte counts, as it would keep `close` waiting
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_due = self.loop.call_later(settings.MAX_STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._read_due)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._headers_due)
        _cancel(self._read_due)

    def _await_headers(self) -> None:
        _cancel(self._headers_due)
        self._headers_due = self.loop.call_later(settings.MAX_STALL_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
