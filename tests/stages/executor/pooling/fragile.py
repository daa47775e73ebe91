"""A pooling executor whose vector for an input is that input, and which one token kills."""

import os

from msgspec.structs import replace

from tests.stages.executor.fleet import CARD, LEASE
from tokenbus.stages.executor.io import bus_thread
from tokenbus.stages.executor.io.engine_thread import ExecutorService
from tokenbus.stages.executor.pooling.batcher import Batcher
from tokenbus.stages.executor.pooling.engine import PoolingEngine

FATAL = 255


class Model:
    def pool(self, items):
        if any(FATAL in item.ids for item in items):
            os._exit(9)
        return [bytes(item.ids) for item in items]

    def resolved(self):
        return {}


def serve(settings):
    bus_thread.RENEW_INTERVAL = LEASE / 6
    service = ExecutorService(settings, replace(CARD, tasks=("embed",)))
    service.run(PoolingEngine(service.name, Model(), Batcher(64, 64), 16, service.send_ahead), lambda: None)
