import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.servers import MODEL, environment
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.model.checkpoint import fetch

FETCH = """
import sys
from tokenbus.infra.settings import Settings
from tokenbus.stages.model.checkpoint import fetch
print(fetch(Settings(load_format=sys.argv[1]), weights=True))
"""


def fetch_with(cache, load_format, **env):
    env = environment({"HF_HUB_CACHE": str(cache), **env})
    return subprocess.run([sys.executable, "-c", FETCH, load_format], env=env, capture_output=True, text=True)


def test_dummy_weights_download_only_the_small_files_which_then_serve_offline(tmp_path):
    online = fetch_with(tmp_path, "dummy")
    assert online.returncode == 0, online.stderr
    assert {path.name for path in tmp_path.glob("*/snapshots/*/*")} == {
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert fetch_with(tmp_path, "dummy", HF_HUB_OFFLINE="1").stdout == online.stdout
    assert f"Cannot download {MODEL}" in fetch_with(tmp_path, "auto", HF_HUB_OFFLINE="1").stderr


def test_a_download_of_weights_is_announced_unless_they_are_there(tmp_path):
    script = """
from tokenbus.infra.settings import Settings
from tokenbus.stages.model.checkpoint import fetch, fetch_weights
settings = Settings(model="sentence-transformers/all-MiniLM-L6-v2")
folder = fetch(settings, weights=False)
for _ in range(2):
    fetch_weights(settings, folder, print)
"""
    env = environment({"HF_HUB_CACHE": str(tmp_path)})
    said = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert said == "downloading weights, file 1 of 1\n"


@pytest.mark.parametrize(
    ("status", "code", "problem"),
    [
        (401, "GatedRepo", "is gated"),
        (401, "RepoNotFound", "no folder or hub model"),
        (404, "RevisionNotFound", "--revision"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(tmp_path, status, code, problem):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        done = fetch_with(
            tmp_path, "auto", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_OFFLINE="0"
        )
        hub.shutdown()
    assert problem in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "has no config.json"),
        ({"adapter_config.json": {}}, "is an adapter"),
        ({"config.json": {}, "adapter_model.safetensors": {}}, "is an adapter"),
        ({"config.json": {}, "pytorch_model.bin": {}}, "has no .safetensors"),
        ({"config.json": {}, "model.safetensors.index.json": []}, r"Cannot read .*index\.json"),
        ({"config.json": {}, "model.safetensors.index.json": {"weight_map": {"w": "two"}}}, "lacks two"),
    ],
)
def test_an_incomplete_folder_is_refused_by_what_it_lacks(tmp_path, files, problem):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=problem):
        fetch(Settings(model=str(tmp_path)), weights=True)


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        fetch(Settings(model=str(tmp_path / "absent")), weights=False)
