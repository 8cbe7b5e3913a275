"""A server on loopback that answers as the Hugging Face Hub does for one gated model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

NAME = "owner/tiny"
TOKEN = "hf_StandInTokenOfTheTests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.downloads = []  # The commit and the name of each file that was sent.
        self.before_download = lambda name: None

    def push(self, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.branches[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        repository, found, rest = path.removeprefix("/api/models").partition(f"/{NAME}")
        if repository or not found:
            return self._send(404, error="RepoNotFound")
        _, kind, revision, name = [*(rest or "/revision/main").split("/", 3), ""][:4]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._send(404, error="RevisionNotFound")
        files = hub.commits[commit]
        if kind == "revision":
            return self._send(200, commit, json.dumps({"id": NAME, "sha": commit}).encode())
        if kind == "tree" and not name:
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": _tag(data)} for each, data in files.items()
            ]
            return self._send(200, commit, json.dumps(tree).encode())
        if kind == "resolve" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, error="GatedRepo")
        if name not in files:
            return self._send(404, commit, error="EntryNotFound")
        if self.command == "GET":
            hub.downloads.append((commit, name))
            hub.before_download(name)
        return self._send(200, commit, files[name])

    def _send(self, status, commit="", data=b"", error=""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": _tag(data), "Content-Length": str(len(data))}
        for name in filter(headers.get, headers):
            self.send_header(name, headers[name])
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def client_of(endpoint, home):
    """Point this process at the server, as after `hf auth login`. The library has read its variables on import."""
    from huggingface_hub import constants, hf_api

    home.mkdir(exist_ok=True)
    (home / "token").write_text(TOKEN)
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", endpoint)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        patch.setenv("HF_ENDPOINT", endpoint)
        patch.delenv("HF_TOKEN", raising=False)
        yield
