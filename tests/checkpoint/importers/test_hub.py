"""Hub names, against a server on loopback that answers as the Hub does."""

import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from elastic_fsdp.checkpoint.export.tokenizer import tokenizer_files
from elastic_fsdp.checkpoint.importers import check_source, open_source
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.errors import CheckpointError
from tests.support import foreign

constants = pytest.importorskip("huggingface_hub.constants")


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves the model owner/tiny, and lists the files that were downloaded."""
    folder = foreign.write_single_process(tmp_path)["safetensors_index"]
    files = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} | {"tokenizer.json": b"{}"}
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.path.startswith("/owner/tiny/resolve/")
            data = files.get(self.path.rpartition("/")[2]) if known else None
            self.send_response(404 if data is None else 200)
            if data is None:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(data or b"").hexdigest())
            self.send_header("Content-Length", str(len(data or b"")))
            self.end_headers()
            return data

        def do_GET(self):
            if data := self.do_HEAD():
                fetched.append(self.path.rpartition("/")[2])
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fetched
        server.shutdown()


def test_a_hub_model_is_downloaded_on_first_use_and_then_works_offline(downloads, monkeypatch):
    expected = {("model", name): value for name, value in foreign.trained()[0].state_dict().items()}
    check_source("owner/tiny", trust=False)
    assert downloads == []
    source = open_source("owner/tiny")
    torch.testing.assert_close(source.read(source.entries), expected)
    assert len(downloads) == 5
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(open_source("owner/tiny").read(expected), expected)


def test_the_trust_in_a_mistyped_path_does_not_pass_to_the_hub(monkeypatch, tmp_path):
    torch.save({"w": torch.ones(2), "hook": functools.partial(print)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(HubModel, "first_of", lambda *_: "pytorch_model.bin")
    monkeypatch.setattr(HubModel, "download", lambda _, name: str(tmp_path / name))
    with pytest.raises(CheckpointError, match="checkpoints/last@REVISION") as caught:
        open_source("checkpoints/last", trust=True).read([("model", "w")])
    assert str(caught.value).count("cannot load from") == 1
    assert list(open_source("checkpoints/last@main", trust=True).entries) == [("model", "w")]


def test_a_tokenizer_comes_from_the_hub(downloads):
    assert tokenizer_files("owner/tiny", required=True) == {"tokenizer.json": b"{}"}


def test_a_name_that_is_neither_a_path_nor_a_model_says_both(downloads):
    with pytest.raises(CheckpointError, match=r"runs/a: there is no such file or directory, and the Hugging Face Hub"):
        check_source("runs/a", trust=False)
    with pytest.raises(CheckpointError, match="no such file or directory; every node"):
        open_source("runs/last.ckpt")
