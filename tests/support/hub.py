"""A mock of the Hugging Face hub on loopback, with one repository."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder, name = unquote(urlsplit(self.path).path), self.server.folder, self.server.repository
        if re.fullmatch(f"/api/models/{name}(/revision/(main|{self.server.commit}))?", path):
            files = [
                {"rfilename": str(each.relative_to(folder)), "size": each.stat().st_size}
                for each in folder.rglob("*.*")
            ]
            return self.answer(
                200, json.dumps({"id": name, "sha": self.server.commit, "siblings": files}).encode()
            )
        if not (match := re.fullmatch(rf"/{name}/resolve/\w+/(.+)", path)):
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        headers = {"X-Repo-Commit": self.server.commit, "ETag": match[1].encode().hex()}
        if not (folder / match[1]).is_file():
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        data = (folder / match[1]).read_bytes()
        if self.server.knows_ranges and (
            wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            return self.answer(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self.answer(200, data, headers)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(repository, scratch):
    """It serves its `folder`, which starts empty. The hub's client caches in `scratch / "cache"`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.repository, server.folder, server.commit = repository, scratch / "hub", "a" * 40
        server.bytes_sent, server.knows_ranges = 0, True
        server.folder.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(scratch / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
