"""Times the thinking-budget kernels (their references, without a GPU) at several lengths of history.

    python benchmarks/budget_kernels.py --max-slowdown 1.5

With --max-slowdown, it fails if a mode that runs in every decode step costs more than that many times
as much at the longest history as at the shortest. Cold scans run once a sequence, and do grow.
"""

import argparse
import sys
from typing import NamedTuple

import torch
from timing import microseconds

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.thinking_budget import force_phrase, scan_history
from tokenbus.kernels.sampling.thinking_budget_table import FORCED_LOGIT, Field, RuleTable
from tokenbus.schemas.model import Markers
from tokenbus.schemas.thinking import Rule, State

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MARKERS = Markers(
    start=(1,),
    end=(2,),
    force=(2,),
    brief=(5, 2),
    sentence=(*range(6, 24), 5, 2),
    tool=(3,),
    tool_closer=(4,),
)
VOCAB, CALLS = 151_936, 32
RULE = RuleTable.build(Rule(MARKERS, [b"a"] * VOCAB), DEVICE)


class Mode(NamedTuple):
    requests: int = 1
    budgeted: int = 1
    """Every how manieth request has a budget."""
    new_tokens: int = 1
    spent: bool = False
    cold: bool = False
    blocks: bool = False
    """Whether every fourth token opens a block, and not just the first."""


MODES = {
    "cached": Mode(new_tokens=0),
    "incremental decode": Mode(),
    "cold scan": Mode(cold=True),
    "cold scan, many blocks": Mode(cold=True, blocks=True),
    "forced end": Mode(spent=True),
    "batched budgeted": Mode(requests=256),
    "batched mixed": Mode(requests=256, budgeted=2),
}


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def measure(mode, history):
    tokens = torch.randint(30, VOCAB, (mode.requests, history + 1), dtype=torch.int32, device=DEVICE)
    tokens[:, 0] = MARKERS.start[0]
    if mode.blocks:
        tokens[:, 0::4], tokens[:, 3::4] = MARKERS.start[0], MARKERS.end[0]
    scan = [RULE.numbers[State(True, "sentence")], 0, 0, 0 if mode.spent else 2 * history, 2**31 - 1]
    unread = ints([[-1] * len(Field) if slot % mode.budgeted else scan for slot in range(mode.requests)])
    histories = ints([[slot, history] for slot in range(0, mode.requests, mode.budgeted)])
    scans = unread.clone()
    scan_history(scans, histories, history, tokens, RULE)
    assert scans[0, Field.SPENT] == (history // 2 if mode.blocks else history - 1)

    # Each call gets a copy of the scans, as a call leaves nothing new for the next to read.
    fresh = (unread if mode.cold else scans).repeat(CALLS, 1, 1)
    copies = fresh.clone()
    logits, slots = torch.zeros(mode.requests, VOCAB, device=DEVICE), ints(range(mode.requests))
    rows = SampleRows(slots, torch.full_like(slots, history - 1 + mode.new_tokens), torch.zeros_like(slots))

    def calls():
        copies.copy_(fresh)
        for copy in copies:
            if mode.cold:
                scan_history(copy, histories, history, tokens, RULE)
            else:
                force_phrase(logits, rows, copy, tokens, RULE)

    time = microseconds(calls, CALLS)
    assert (logits[0, MARKERS.sentence[0]] == FORCED_LOGIT) == mode.spent
    return time


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--histories", type=int, nargs="+", default=[1024, 16384, 131072])
    parser.add_argument("--max-slowdown", type=float)
    arguments = parser.parse_args()
    histories, too_slow = sorted(arguments.histories), []
    print(f"Microseconds a call on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'the CPU'}")
    print(f"{'tokens of history':26}", *(f"{history:>9}" for history in histories))
    for name, mode in MODES.items():
        times = [measure(mode, history) for history in histories]
        print(f"{name:26}", *(f"{time:9.1f}" for time in times))
        if arguments.max_slowdown and not mode.cold and times[-1] > arguments.max_slowdown * times[0]:
            too_slow.append(name)
    if too_slow:
        sys.exit(
            f"Cost grows with history by more than {arguments.max_slowdown} times: {', '.join(too_slow)}"
        )


if __name__ == "__main__":
    main()
