"""Installs the openai SDK for Node in a temporary folder, and runs node/openai.test.mjs there."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.clients.recital import CALLS, TOOLS
from tests.gateway.api.recital import KEY, REPLIES


def test_the_sdk_for_node(reciter, embedder, vector, tmp_path):
    assert shutil.which("npm"), "this check needs Node 20 or later, and npm"
    folder = shutil.copytree(Path(__file__).with_name("node"), tmp_path / "node")
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    subprocess.run(["npm", "install", *quiet], cwd=folder, check=True)
    given = {"url": reciter.url, "key": KEY, "embedderUrl": embedder.url, "vector": vector}
    given |= {"replies": REPLIES, "tools": TOOLS, "calls": CALLS}
    env = os.environ | {"GIVEN": json.dumps(given)}
    subprocess.run(["node", "--test", "openai.test.mjs"], cwd=folder, env=env, check=True)
