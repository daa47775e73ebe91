"""How long `tokenbus decode` takes from start to exit, called as the NATS CLI calls it: once a message.

python benchmarks/decode_start.py [--runs N]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tokenbus.schemas.codec import encode
from tokenbus.schemas.outputs import BatchStrOutput

ROWS = 256


def milliseconds(command: list[str], payload: bytes) -> float:
    began = time.perf_counter()
    subprocess.run(command, input=payload, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    runs = parser.parse_args().runs
    batch = BatchStrOutput(
        rids=[f"{row:028x}" for row in range(ROWS)],
        routes=["0123456789abcdef"] * ROWS,
        attempts=[1] * ROWS,
        offsets=[100] * ROWS,
        token_ids=[[11977]] * ROWS,
        extras=[None] * ROWS,
        reasoning_tokens=[0] * ROWS,
        texts=[" apple"] * ROWS,
        reasonings=[""] * ROWS,
    )
    commands = {
        "tokenbus decode": [str(Path(sys.executable).with_name("tokenbus")), "decode"],
        "python alone": [sys.executable, "-c", ""],
    }
    for name, command in commands.items():
        times = [milliseconds(command, encode(batch)) for _ in range(runs)]
        print(f"{name}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


if __name__ == "__main__":
    main()
