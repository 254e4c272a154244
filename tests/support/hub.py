"""A mock of the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from engine.plugin import files

HANG_UP = "hang up"
CUT_OFF = "cut off"
GATED = 403, {"X-Error-Code": "GatedRepo"}
BAD_TOKEN = 401, {"X-Error-Message": "Invalid credentials in Authorization header"}
# With what the user is told.
FAULTS = [
    (HANG_UP, "fetching failed .* Check the connection"),
    ((503, {}), "status 503. Try again later"),
    ((429, {}), "limiting requests .*hf auth login"),
    ((403, {}), "refuses access .* HF_TOKEN"),
    ((451, {"X-Error-Message": "Not in your region"}), "refuses the request .*Not in your region"),
    (BAD_TOKEN, "refuses access .*Invalid credentials.* HF_TOKEN"),
    (GATED, "is gated. Ask for access"),
    ((401, {}), "Check the name; if it is private"),
]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.fault = hub.fault(self.command, path)
        hub.requests.append((self.command, path, self.headers["Range"]))
        if self.fault == HANG_UP:
            return None
        if isinstance(self.fault, tuple):
            return self.answer(self.fault[0], b"", self.fault[1])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, b"")
        if re.fullmatch(f"/api/models/{hub.repository}(/revision/(main|{hub.commit}))?", path):
            files = [{"rfilename": name, "size": size} for name, size in self.list_sizes().items()]
            about = {"id": hub.repository, "sha": hub.commit, "siblings": files}
            return self.answer(200, json.dumps(about).encode())
        if re.fullmatch(rf"/api/models/{hub.repository}/tree/\w+", path):
            sizes = self.list_sizes()
            files = [{"type": "file", "path": name, "size": sizes[name], "oid": "0"} for name in sizes]
            return self.answer(200, json.dumps(files).encode())
        if path.startswith(f"/api/models/{hub.repository}/tree/"):
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if not (match := re.fullmatch(rf"/{hub.repository}/resolve/(\w+)/(.+)", path)):
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not re.fullmatch("main|[0-9a-f]{40}", match[1]):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        return self.send_file(hub.folder / match[2], hub.commit if match[1] == "main" else match[1])

    def do_HEAD(self):
        self.do_GET()

    def list_sizes(self):
        folder = self.server.folder
        return {str(each.relative_to(folder)): each.stat().st_size for each in folder.rglob("*.*")}

    def send_file(self, path, commit):
        if not path.is_file():
            return self.answer(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and self.server.knows_ranges:
            return self.answer(206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1], headers)
        return self.answer(200, data, headers)

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if self.fault == CUT_OFF else body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(repository, scratch):
    """It serves its `folder`, which starts empty. The hub's client caches in `scratch / "cache"`.

    Setting `token` makes it private. `fault(method, path)` may give `HANG_UP`, `CUT_OFF`, or a status with
    headers. `requests` lists each one's method, path and range. Nobody sleeps between tries: `waits`
    lists the seconds.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.repository, server.folder, server.commit = repository, scratch / "hub", "a" * 40
        server.bytes_sent, server.knows_ranges, server.requests = 0, True, []
        server.token, server.fault, server.waits = None, lambda method, path: None, []
        server.folder.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        # Both libraries keep a client that has copied the endpoint.
        patch.setattr(hf_api.api, "endpoint", endpoint)
        patch.setattr("transformers.utils.hub._hf_api", None)
        patch.setattr(constants, "HF_HUB_CACHE", str(scratch / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_TOKEN_PATH", str(scratch / "token"))
        patch.delenv("HF_TOKEN", raising=False)
        for module in (_http, file_download, files):
            patch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
