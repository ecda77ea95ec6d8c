"""Which files are downloaded, and what a download that fails says."""

import http.server
import json
import threading

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import filter_repo_objects

from tests.support import checkpoints
from tokenway.errors import ConfigError, ServiceError
from tokenway_worker.checkpoint import files, hub


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if "silent" in self.path:
            self.server.test_has_ended.wait(20)
            return
        self.send_response(503 if "down" in self.path else 401)
        if "down" not in self.path:
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(autouse=True)
def failing_hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.test_has_ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(hub, "_ANSWER_SECONDS", 0.5)
        yield
        server.test_has_ended.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        ("a/gated", ConfigError, "accept its terms"),
        ("a/misspelt", ConfigError, "check the name"),
        ("a/down", ServiceError, "503"),
        ("a/silent", ServiceError, "timed out"),
    ],
)
def test_a_failed_download_names_the_model_and_the_way_out(tmp_path, model, error, cause):
    with pytest.raises(error, match=f"{model}.*{cause}.*make run MODEL="):
        files.locate(model, files.TEXT_FILES, cache=str(tmp_path))


def test_a_folder_in_the_home_of_an_unknown_user_is_refused():
    with pytest.raises(ConfigError, match="~no-such-user/model: no such folder"):
        files.locate("~no-such-user/model", files.TEXT_FILES)


@pytest.mark.parametrize("name", ["down", "silent"])
def test_a_cached_model_needs_no_hub(tiny, tmp_path, name):
    repository = tmp_path / f"models--a--{name}"
    snapshot = checkpoints.copy(tiny, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    assert files.locate(f"a/{name}", files.TEXT_FILES, cache=str(tmp_path)) == snapshot


@pytest.mark.parametrize(
    ("weights", "has_index"),
    [
        (["model.safetensors"], False),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], False),
        (["model.safetensors-00001-of-00001.safetensors"], True),  # Qwen3.5's
        (["layers-0.safetensors", "outside[1].safetensors"], True),
    ],
)
def test_the_weights_are_downloaded_under_any_name_and_no_second_copy(
    tmp_path, monkeypatch, weights, has_index
):
    repository = dict.fromkeys([*weights, "consolidated.safetensors"], "")
    if has_index:
        index = {"weight_map": {f"tensor of {name}": name for name in weights}}
        repository["model.safetensors.index.json"] = json.dumps(index)

    def download(model, patterns, revision, cache):
        for name in filter_repo_objects(repository, allow_patterns=list(patterns)):
            (tmp_path / name).write_text(repository[name])
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    files.download_weights("a/model")
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == weights
