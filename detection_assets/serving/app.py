"""The routes: `POST /predict`, `GET /health` and `GET /card`."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from detection_assets.datasets.images import OversizedImage, Upload
from detection_assets.errors import UserError
from detection_assets.serving.service import Service

logger = logging.getLogger(__name__)

MAX_UPLOAD_BYTES = 32 << 20
MAX_UPLOAD_PIXELS = 64_000_000
MAX_REQUESTS = 128  # that are being read or are waiting, which bounds the memory that uploads take

_UPLOAD_SECONDS = 60


def build_app(service: Service) -> Starlette:
    admitted = asyncio.Semaphore(MAX_REQUESTS)

    async def predict(request: Request) -> Response:
        min_score = _min_score(request)
        if admitted.locked():
            raise HTTPException(503, f"{MAX_REQUESTS} requests are waiting already.", {"Retry-After": "1"})
        async with admitted:
            upload = Upload("The upload", await _content(request), MAX_UPLOAD_PIXELS)
            try:
                return _json(await asyncio.wrap_future(service.submit(upload, min_score)))
            except UserError as error:
                raise HTTPException(413 if isinstance(error, OversizedImage) else 400, str(error)) from None

    async def health(request: Request) -> Response:
        status = "outdated" if service.fault else "ok"  # the cause names paths, so it is only in the log
        return _json({"status": status, "version": service.loaded.version})

    async def card(request: Request) -> Response:
        predictor, version = service.loaded
        return _json({"version": version, **predictor.card.model_dump(mode="json")})

    async def refusal(request: Request, error: Any) -> Response:
        return _json({"error": error.detail}, error.status_code, error.headers)

    routes = [Route("/predict", predict, methods=["POST"]), Route("/health", health), Route("/card", card)]
    return Starlette(routes=routes, exception_handlers={HTTPException: refusal})


def serve(service: Service, host: str, port: int) -> None:
    """Until it is stopped. Requests that have arrived by then are answered."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it makes
    address = f"[{host}]" if ":" in host else host
    logger.info(f"Serving {service.loaded.version} at http://{address}:{listener.getsockname()[1]}/predict")
    try:
        uvicorn.Server(uvicorn.Config(build_app(service), log_level="warning", ws="none")).run([listener])
    finally:
        service.close()


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def _min_score(request: Request) -> float | None:
    if unknown := request.query_params.keys() - {"min_score"}:
        raise HTTPException(400, f"There is no parameter {min(unknown)!r}; there is `min_score`.")
    if (text := request.query_params.get("min_score")) is None:
        return None
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise HTTPException(400, "`min_score` is a number from 0 to 1.")


async def _content(request: Request) -> bytes:
    """The body, or the one file of a form. An oversized one is refused before the rest of it is read."""
    too_large = HTTPException(413, f"The upload is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > MAX_UPLOAD_BYTES:
            raise too_large
        return message

    limited = Request(request.scope, receive)
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return await limited.body()
            async with limited.form(max_files=1, max_fields=0) as form:
                files = [value for value in form.values() if isinstance(value, UploadFile)]
                return await files[0].read() if files else b""
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The upload did not arrive within {_UPLOAD_SECONDS} s.") from None
