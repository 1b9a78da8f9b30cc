"""Answers a browser's requests, on the loopback interface and only with the token."""

import contextlib
import gzip
import hashlib
import hmac
import logging
import secrets
import socketserver
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import msgspec

from msprobe_lite.errors import MsprobeError
from msprobe_lite.report.html.calls import CallsQuery
from msprobe_lite.report.html.shell import render_shell, to_json
from msprobe_lite.report.store.paths import timestamp_of
from msprobe_lite.util.text import escape_controls
from msprobe_lite.view.folder import Folder
from msprobe_lite.view.followed_run import FollowedRun

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_HTML, _JSON, _TEXT = "text/html; charset=utf-8", "application/json", "text/plain; charset=utf-8"
_HEADERS = {
    "Cache-Control": "private, no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    # A page's own policy narrows this. It binds a saved page too, which anyone who can write to the folder may edit.
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_MIN_COMPRESSED_BYTES = 1400
_IDLE_SECONDS = 60

Parameters = dict[str, str]


class Response(NamedTuple):
    """An answer, before it is compressed."""

    body: bytes
    content_type: str = _JSON
    status: HTTPStatus = HTTPStatus.OK


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        self.response = Response(escape_controls(reason).encode(errors="backslashreplace"), _TEXT, status)


class ViewServer(socketserver.ThreadingTCPServer):
    """Serves the pages of a folder. Every link is relative, so the pages work at any port that a tunnel gives them.

    Example:
        with ViewServer(Folder(Path("msprobe_reports")), port=0) as server:
            print(server.url)
            server.serve_forever()
    """

    allow_reuse_address = daemon_threads = True

    def __init__(self, folder: Folder, port: int) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        self.port, self._folder, self._token = self.server_address[1], folder, secrets.token_hex(24)
        self._routes: dict[str, Callable[[Parameters], Response]] = {
            "/": self._list_page,
            "/runs/data": lambda _: Response(to_json(self._list_data())),
            "/run": self._run_page,
            "/run/data": lambda given: Response(to_json(self._run(given).data() | {"home": self._link("./")})),
            "/run/calls": self._calls,
            "/run/call": lambda given: Response(to_json(_found(self._run(given).call(given.get("id", "")), "call"))),
            "/page": lambda given: Response(_found(folder.saved_page(given.get("path", "")), "page"), _HTML),
        }

    @property
    def url(self) -> str:
        """The address of the list of runs, with the token."""
        return self._link(f"http://{LOOPBACK}:{self.port}/")

    def respond(self, target: str) -> Response:
        """Return the answer to a GET of a path with its query."""
        route, _, query = target.partition("?")
        given = dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
        try:
            token = self._page_token(given.get("path", "")) if route == "/page" else self._token
            if not hmac.compare_digest(_to_bytes(given.get("token", "")), token.encode()):
                advice = "Open the whole address that `msprobe-lite view` has printed. Each start has a new token."
                raise _Refusal(HTTPStatus.FORBIDDEN, f"The token is missing or wrong. {advice}")
            response: Response = _found(self._routes.get(route), "page")(given)
        except _Refusal as refusal:
            return refusal.response
        except (MsprobeError, OSError) as error:
            return _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, str(error)).response
        except Exception as error:
            log.exception("cannot answer a request for %s", route)
            return _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"The server has failed: {error!r}").response
        return response

    def _link(self, route: str, path: Path | None = None) -> str:
        if path is None:
            return f"{route}?token={self._token}"
        name = str(path.relative_to(self._folder.root))
        token = self._page_token(name) if route == "page" else self._token
        return f"{route}?{urlencode({'path': _to_bytes(name), 'token': token}, safe='/')}"

    def _page_token(self, name: str) -> str:
        """Return a token that opens only one saved page, since that file's scripts can read their own address."""
        return hmac.new(self._token.encode(), _to_bytes(name), "sha256").hexdigest()[:48]

    def _list_page(self, _given: Parameters) -> Response:
        return _page("runs", f"Runs in {self._folder.root.name}", self._link("runs"))

    def _list_data(self) -> dict[str, Any]:
        folder, contents = self._folder, self._folder.contents()

        def file(route: str, path: Path, changed: float) -> dict[str, Any]:
            name = _printable(path.relative_to(folder.root))
            return {"link": self._link(route, path), "path": name, "changed": round(changed)}

        runs = [
            file("run", run.path, max(contents.stores.get(store, 0.0) for store in run.stores))
            | {"started": _printable(timestamp_of(run.path)), "live": run.is_live, "problem": _printable(run.problem)}
            | (run.overview._asdict() if run.overview else {})
            for run in folder.runs(contents)
        ]
        pages = [
            file("page", path, changed) | msgspec.structs.asdict(overview)
            for path, changed in contents.pages.items()
            if (overview := folder.page_overview(path))
        ]
        return {"folder": _printable(folder.root), "runs": runs, "pages": pages, "is_cut_short": contents.is_cut_short}

    def _run(self, given: Parameters) -> FollowedRun:
        run: FollowedRun = _found(self._folder.run(given.get("path", "")), "run")
        return run

    def _run_page(self, given: Parameters) -> Response:
        run = self._run(given)
        name = (run.overview and run.overview.name) or timestamp_of(run.path)
        return _page("run", f"run {name}", self._link("run", run.path))

    def _calls(self, given: Parameters) -> Response:
        try:
            query = msgspec.convert(given, CallsQuery, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"The filter is not valid: {error}") from None
        return Response(to_json(self._run(given).calls(query)))


class _Handler(BaseHTTPRequestHandler):
    """Speaks HTTP. It has only GET, so any other method is refused."""

    server: ViewServer
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", _IDLE_SECONDS, True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed, or the tunnel has ended
            super().handle()

    def do_GET(self) -> None:
        body, content_type, status = self.server.respond(self.path)
        headers = _HEADERS | {"Content-Type": content_type, "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
        if status is HTTPStatus.OK and self.headers["If-None-Match"] == headers["ETag"]:
            body, status = b"", HTTPStatus.NOT_MODIFIED
        elif len(body) > _MIN_COMPRESSED_BYTES and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=3), "gzip"
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if status is not HTTPStatus.NOT_MODIFIED:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_arguments: object) -> None:
        """Log nothing, since every request holds the token."""


def _page(kind: str, title: str, endpoint: str) -> Response:
    return Response(render_shell(kind, _printable(title), endpoint=endpoint).encode(), _HTML)


def _found(value: Any, what: str) -> Any:
    if value is None:
        raise _Refusal(HTTPStatus.NOT_FOUND, f"This folder has no such {what}.")
    return value


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _printable(name: str | Path) -> str:
    """Return a name as text that JSON can hold. A file's name need not be UTF-8."""
    return _to_bytes(str(name)).decode(errors="backslashreplace")
