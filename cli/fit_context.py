"""`--max-model-len auto`: finds the longest context that fits, before any stage starts, since all must agree.

The search needs PyTorch and the device, so it runs in a process of its own, which gives both back.
"""

import asyncio
import logging
import os
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace

from tokenbus.cli.ranks import Node
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.identity import in_force
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import running_broker_url
from tokenbus.infra.settings import Settings, inherited_settings, to_environment

RESULT = "max_model_len="


def fit_context(settings: Settings, folder: Path) -> Settings:
    """Running workers and unfinished requests keep their length, whatever memory is free now."""
    length = asyncio.run(_length_in_force(settings)) or _search_apart(settings, folder)
    return replace(settings, max_model_len=int(length), fits_context=False)


async def _length_in_force(settings: Settings) -> str | None:
    url = settings.nats_url or running_broker_url(settings)
    async with aclosing(await Bus.connect(replace(settings, nats_url=url), "serve")) as bus:
        return await in_force(bus, "--max-model-len")


def _search_apart(settings: Settings, folder: Path) -> str:
    keyless = replace(settings, api_key=None, admin_key=None, inspector_key=None)
    command, env = [sys.executable, "-P", "-m", __name__, str(folder)], os.environ | to_environment(keyless)
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    answer = done.stdout.strip().rpartition("\n")[2]
    if not answer.startswith(RESULT):
        raise StartupError(
            answer or "The search for the longest context failed. Give --max-model-len a number."
        )
    return answer.removeprefix(RESULT)


def _search(settings: Settings, folder: Path) -> int:
    from tokenbus.stages.executor.loader import longest_context
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.vocab import Vocab

    card = load_card(settings, folder, Vocab.load(folder))
    ranks = Node(settings).ranks if settings.tensor_parallel_size > 1 else None
    return longest_context(settings, card, folder, ranks)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The executor makes the same plan, and gives its warnings.
    try:
        print(f"{RESULT}{_search(inherited_settings() or Settings(), Path(sys.argv[1]))}")
    except StartupError as error:
        print(*str(error).splitlines())
    except KeyboardInterrupt:
        pass
