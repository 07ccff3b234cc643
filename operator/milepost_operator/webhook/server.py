"""The webhook's HTTPS server. It answers a POST with a function's result, and any GET as a health check."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path

from aiohttp import web

from milepost_operator.objects import Object

MAX_REQUEST_BYTES = 8 << 20
# How long a client may take to send its headers, and then its body. asyncio allows a minute for the TLS handshake.
CLIENT_TIMEOUT_SECONDS = 120.0
_MAX_CONCURRENT = 256  # A gang's pods are all created at once.


@asynccontextmanager
async def serving(host: str, port: int, certificates: Path, answer: Callable[[Object], Object]) -> AsyncIterator[int]:
    """Serves during the block, and yields the port. At the end, it finishes the requests that are under way."""
    threads = ThreadPoolExecutor(_MAX_CONCURRENT)

    async def handle(request: web.Request) -> web.Response:
        reply: Object = {}
        if request.method == "POST":  # `answer` blocks on the API server, so it must not run on the event loop.
            reply = await asyncio.wrap_future(threads.submit(answer, await _admission_request(request)))
        response = web.json_response(reply)
        # The API server would keep a connection to a pod that has left the Service, and lose a request when it exits.
        response.force_close()
        return response

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.get("/", handle), web.post("/", handle)])
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=CLIENT_TIMEOUT_SECONDS, auto_decompress=False)
    await runner.setup()
    # OpenSSL calls this in every handshake, so a renewed certificate is served without a restart.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.sni_callback = lambda connection, *_: setattr(connection, "context", _current_context(certificates))
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=_MAX_CONCURRENT).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def _admission_request(request: web.Request) -> Object:
    try:
        return {**json.loads(await asyncio.wait_for(request.read(), CLIENT_TIMEOUT_SECONDS))["request"]}
    except (ValueError, LookupError, TypeError, TimeoutError, ConnectionError):
        raise web.HTTPBadRequest(reason="expected an AdmissionReview") from None


def _current_context(certificates: Path) -> ssl.SSLContext:
    # The kubelet swaps a link to a new directory, so resolving it once gives a certificate and the matching key.
    certificate = (certificates / "tls.crt").resolve()
    return _load_context(certificate, certificate.stat().st_mtime_ns)


@lru_cache(1)
def _load_context(certificate: Path, version: int) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("tls.key"))
    return context
