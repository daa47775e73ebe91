"""Run it from the repository's root. It exits with 1 if the server falls short.

python -m benchmarks.chaos storm          overlapping faults; no reply may change, and no erased word stay
python -m benchmarks.chaos pauses         one fault at a time; the longest pause that a client sees
python -m benchmarks.chaos long-streams   an output stage's recovery with long streams, against short ones
"""

import argparse
import sys
from pathlib import Path

import uvloop

from benchmarks.chaos.faults import KINDS, TWO_OF_EACH, WITH_POOLS, toy_server
from benchmarks.chaos.pauses import long_streams, pauses
from benchmarks.chaos.storm import report, storm
from tests.support.small_disk import small_disk_if_allowed
from tokenbus.infra.settings import MIN_RETENTION_BYTES

STORM_DISK = 2 * 2**30
"""It is in main memory."""
KEYS = ("first-key", "second-key", "third-key")
BYTES_PER_REQUEST = 200_000
"""Beyond the smallest retention, this leaves room for every background result."""
# One narrow head, so that two cores can attend to tens of thousands of tokens.
THIN = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--log", type=Path, help="where to keep the server's output")
    modes = parser.add_subparsers(dest="mode", required=True)
    mode = modes.add_parser("storm")
    mode.add_argument("--requests", type=int, default=5000)
    mode.add_argument("--concurrency", type=int, default=64)
    mode.add_argument("--faults", type=int, default=200)
    mode.add_argument("--seed", type=int, default=0)
    mode.add_argument("--pools", action="store_true", help="add a prefill executor to two that decode")
    mode.add_argument("--ranks", type=int, default=1, help="of each executor")
    mode = modes.add_parser("pauses")
    mode.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    mode.add_argument("--rounds", type=int, default=3)
    mode = modes.add_parser("long-streams")
    mode.add_argument("--lengths", type=int, nargs=2, default=(3000, 30_000))
    mode.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    if args.mode == "long-streams":
        room = 4 * max(args.lengths)
        shape = THIN | {"max_position_embeddings": room, "max_model_len": room, "dtype": "float32"}
        with toy_server(*TWO_OF_EACH, log=args.log, **shape) as server:
            return uvloop.run(long_streams(server, args.lengths, args.rounds, limit=room - 100))
    if args.mode == "pauses":
        with toy_server(*TWO_OF_EACH, log=args.log) as server:
            return uvloop.run(pauses(server, args.only, args.rounds))
    retention = "--retention-bytes", MIN_RETENTION_BYTES + args.requests * BYTES_PER_REQUEST
    layout = *(WITH_POOLS if args.pools else TWO_OF_EACH), "--standby", "--tensor-parallel-size", args.ranks
    with (
        small_disk_if_allowed(STORM_DISK) as disk,
        toy_server(*layout, *retention, log=args.log, disk=disk, keys=KEYS) as server,
    ):
        outcome = uvloop.run(
            storm(
                server,
                args.requests,
                args.concurrency,
                args.faults,
                args.seed,
                fresh_starts=3,
                disk=disk,
                keys=KEYS,
            )
        )
        print(report(outcome), flush=True)
        return outcome.passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
