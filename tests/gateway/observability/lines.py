"""What the tests of observability share: the stages, their clocks, and a log that is still being written."""

import json

from tests.support.servers import eventually, wait_until

STAGES = ["tokenize", "dispatch", "queue", "prefill", "decode", "output_processing", "detokenize", "send"]
SKEWS = {"gateway": 300, "tokenizer": -120, "executor": -600, "output-processor": 180, "detokenizer": -240}


class Lines:
    def __init__(self, path):
        self.path = path

    def all(self, **fields):
        lines = map(json.loads, self.path.read_text().split("\n")[:-1] if self.path.exists() else ())
        return [line for line in lines if fields.items() <= line.items()]

    def one(self, **fields):
        (line,) = wait_until(lambda: self.all(**fields))
        return line

    async def next(self, **fields):
        (line,) = await eventually(lambda: self.all(**fields))
        return line
