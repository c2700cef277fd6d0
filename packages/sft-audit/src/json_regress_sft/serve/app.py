"""The routes. No part of a request ever names a file: an audit is a number, and an example is a key.

    GET  /                          the start page, or with DATA a redirect to its audit
    POST /upload, /example          audit it, and answer with the address of its page
    GET  /audits/N/                 that page
    GET  /audits/N/samples, sample, report.json

`server` puts the secret before these paths.
"""

import itertools
import tempfile
import threading
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import Path, PurePath
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from json_regress import canonical
from json_regress.errors import as_failure
from json_regress.page import viewer_data
from json_regress.plugin import Executor, Failure, Source
from json_regress.terminal import visible
from json_regress_sft.contract import LIMITS
from json_regress_sft.data import open_dataset
from json_regress_sft.options import Options, declared
from json_regress_sft.plan import Vocabulary, load_vocabulary
from json_regress_sft.serve import pages
from json_regress_sft.serve.samples import ServedAudit

_KEPT_AUDITS = 8
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]
_Query = TypeVar("_Query")


class _Filter(msgspec.Struct):
    code: str = ""
    role: str = ""
    start: _Index = 0


class _Wanted(msgspec.Struct):
    id: str | None = None
    ordinal: _Index = 0
    token: _Index | None = None
    code: str = ""


class _File(msgspec.Struct):
    name: str
    roles: str = "assistant"


class App:
    """Serves one dataset that is `given`, or else the files that a person uploads."""

    def __init__(self, options: Options, vocabulary: Vocabulary, given: ServedAudit | None) -> None:
        self._options, self._vocabulary = options, vocabulary
        self._takes_uploads = given is None
        self._audits = {1: given} if given else {}
        self._numbers = itertools.count(1)
        # One request is worked on at a time, which bounds memory and keeps the audits' caches simple.
        self._lock = threading.Lock()

    def routes(self) -> list[Route]:
        routes = [
            Route("/", self._endpoint(self._start)),
            Route("/audits/{number:int}/", self._endpoint(self._page)),
            Route("/audits/{number:int}/samples", self._endpoint(self._samples)),
            Route("/audits/{number:int}/sample", self._endpoint(self._sample)),
            Route("/audits/{number:int}/report.json", self._endpoint(self._report)),
        ]
        if self._takes_uploads:
            routes.append(Route("/upload", self._endpoint(self._upload), methods=["POST"]))
            routes.append(Route("/example", self._endpoint(self._example), methods=["POST"]))
        return routes

    def close(self) -> None:
        for served in self._audits.values():
            served.close()

    def _endpoint(self, handler: Callable[[Request], Response]) -> Callable[[Request], Awaitable[Response]]:
        """Run `handler` in a thread, with the body in `request.state.body`. Any failure becomes an answer."""

        def locked(request: Request) -> Response:
            with self._lock:
                return handler(request)

        async def endpoint(request: Request) -> Response:
            try:
                request.state.body = await _read_body(request)
                return await run_in_threadpool(locked, request)
            except Exception as error:
                failure = as_failure(error)
                status = 500 if failure.code == "internal_error" else 400
                return _json({"error": visible(failure.message)}, status)

        return endpoint

    def _start(self, request: Request) -> Response:
        if not self._takes_uploads:
            return RedirectResponse("audits/1/")
        roles = ("assistant",) if self._options.roles is None else self._options.roles
        return HTMLResponse(pages.start_page(roles, self._vocabulary.tokenizer is not None))

    def _audit(self, request: Request) -> ServedAudit:
        if (served := self._audits.get(request.path_params["number"])) is None:
            cause = f"there is no such audit: only the last {_KEPT_AUDITS} are kept. Give the file again"
            raise Failure("usage_error", cause)
        return served

    def _page(self, request: Request) -> Response:
        return HTMLResponse(pages.audit_page(self._audit(request), "../../" if self._takes_uploads else None))

    def _samples(self, request: Request) -> Response:
        wanted = _query(request, _Filter)
        listing = self._audit(request).listing(wanted.code, wanted.role, wanted.start)
        return _json(msgspec.to_builtins(listing))

    def _sample(self, request: Request) -> Response:
        served, wanted = self._audit(request), _query(request, _Wanted)
        ordinal = wanted.ordinal if wanted.id is None else served.find(wanted.id)
        opened = served.open(ordinal, wanted.token, wanted.code)
        place = {"ordinal": ordinal, "focus": opened.focus, "later_finding": opened.later_finding}
        return _json(place | {"data": viewer_data([opened.sample])})

    def _report(self, request: Request) -> Response:
        headers = {"Content-Disposition": 'attachment; filename="report.json"'}
        return Response(self._audit(request).report.to_json(), 200, headers, "application/json")

    def _upload(self, request: Request) -> Response:
        file = _query(request, _File)
        name, suffix = file.name[:200], PurePath(file.name).suffix.lower()
        if suffix not in _SUFFIXES:
            cause = "an upload must be a .json or .jsonl file. For others, run: json-regress sft serve FILE"
            raise Failure("invalid_input", f"{name}: {cause}")
        roles = declared()["roles"].convert(file.roles)
        with tempfile.TemporaryDirectory(prefix="json-regress-") as folder:
            path = Path(folder, "upload" + suffix)
            path.write_bytes(request.state.body)
            dataset = open_dataset(Source("data", name, path), LIMITS["interactive"])
            if dataset.header is None and not roles:
                raise Failure("usage_error", "Choose at least one role that may be trained.")
            options = msgspec.structs.replace(
                self._options, roles=None if dataset.header else roles, limits="interactive"
            )
            served = ServedAudit(f"Audit of {name}", dataset, options, self._vocabulary, Executor(1))
        if served.audit.over_budget:
            served.close()
            raise Failure("invalid_input", f"{name} is too large. {pages.UPLOAD_LIMITS}")
        return self._keep(served)

    def _example(self, request: Request) -> Response:
        name = _query(request, _File).name
        if name not in pages.EXAMPLES:
            raise Failure("usage_error", f"there is no example {name!r:.100}")
        folder = Path(str(resources.files(__package__)), "examples")
        options = Options(tokenizer=folder / "tokenizer" if pages.EXAMPLES[name].needs_tokenizer else None)
        source = Source("data", name, folder / name)
        return self._keep(
            ServedAudit(f"Audit of {name}", source, options, load_vocabulary(options), Executor(1))
        )

    def _keep(self, served: ServedAudit) -> Response:
        number = next(self._numbers)
        self._audits[number] = served
        if oldest := self._audits.pop(number - _KEPT_AUDITS, None):
            oldest.close()
        return _json({"page": f"audits/{number}/"})


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > pages.MAX_UPLOAD_BYTES:
            name = request.query_params.get("name", "The file")[:200]
            raise Failure("invalid_input", f"{name} is too large. {pages.UPLOAD_LIMITS}")
    return bytes(body)


def _query(request: Request, kind: type[_Query]) -> _Query:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise Failure("usage_error", f"the request is malformed: {error}") from None


def _json(value: Any, status: int = 200) -> Response:
    return Response(canonical.dumps(value), status, media_type="application/json")
