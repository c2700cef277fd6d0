"""Listens on 127.0.0.1, and lets through only the requests that the page itself makes.

Other users of this machine can reach the port, and so can any site that is open in the browser. The
secret in the path stops both. A site that points its own name at 127.0.0.1 is also stopped by the Host
header, and one that has somehow learnt the secret by the Origin header.
"""

import contextlib
import hmac
import secrets
import signal
import socket
from collections.abc import Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, Router
from starlette.types import Receive, Scope, Send

from json_regress.plugin import Failure

HOST = "127.0.0.1"
_HEADERS = [
    # The secret is in the page's address, which must go into no Referer and no cache.
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Cross-Origin-Opener-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
]


def reserve(port: int) -> socket.socket:
    """Listen before the audit, so that a port that is taken is known at once. Port 0 is any free one."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = f"cannot listen on {HOST}:{port}: {error.strerror}. Pass another --port, or none"
        raise Failure("io_error", cause) from None


@contextlib.contextmanager
def hang_up_interrupts() -> Iterator[None]:
    """Make a closed terminal stop us as Ctrl+C does, so that the copy of the data is deleted."""
    # Windows has no such signal, and `nohup` has asked for it to be ignored.
    if not hasattr(signal, "SIGHUP") or signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Server:
    def __init__(self, listener: socket.socket, routes: list[Route]) -> None:
        self._listener = listener
        self._host = f"{HOST}:{listener.getsockname()[1]}"
        self._secret = secrets.token_urlsafe(24)
        self._router = Router([Mount(f"/{self._secret}", routes=routes)])
        self.url = f"http://{self._host}/{self._secret}/"

    def run(self) -> None:
        """Serve until an interrupt."""
        # An access log would hold the secret.
        config = uvicorn.Config(
            self._guard,
            interface="asgi3",
            headers=_HEADERS,
            access_log=False,
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([self._listener])

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (PlainTextResponse(refusal, 403) if refusal else self._router)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> str | None:
        if headers.getlist("host") != [self._host]:
            return f"This server answers only as {self._host}."
        if headers.getlist("origin") not in ([], [f"http://{self._host}"]):
            return "This server answers only its own page."
        given = path.removeprefix("/").partition("/")[0]
        if not hmac.compare_digest(given.encode(errors="replace"), self._secret.encode()):
            return "Open the whole address that json-regress sft serve printed, with its secret."
        return None
