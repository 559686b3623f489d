"""A model hub on loopback, with as much of the real one's API as its client uses to download."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from harness import snapshot

ROUTE = re.compile(r"(/api/models)?/(?P<name>[^/]+/[^/]+)(/(?P<verb>\w+)/(?P<revision>[^/]+)(/(?P<file>.+))?)?")


@dataclass
class Hub:
    """`folders` holds each repository's files, by `owner/name`, or `owner/name@branch`. Any other is private."""

    env: dict = field(default_factory=dict)  # for a process that is to use it
    folders: dict = field(default_factory=dict)
    downloaded: list = field(default_factory=list)

    def find(self, name, revision):
        """The commit and its files."""
        for key, folder in self.folders.items():
            files = snapshot(folder)
            commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
            own, _, branch = key.partition("@")
            if own == name and revision in (commit, branch or "main"):
                return commit, files
        return None, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server.hub, ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        commit, files = hub.find(route["name"], route["revision"] or "main") if route else (None, {})
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if not commit:
            self._reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif route["verb"] == "resolve":
            hub.downloaded += [route["file"]] if self.command == "GET" else []
            self._reply(200, files[route["file"]], {"X-Repo-Commit": commit, "ETag": f'"{hashes[route["file"]]}"'})
        elif route["verb"] == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            self._reply(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": route["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self._reply(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home), "no_proxy": "*"}
        server.hub = Hub(env | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"})
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
