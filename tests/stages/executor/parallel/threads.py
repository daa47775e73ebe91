"""An executor's ranks as threads that talk by gloo. On a GPU they share one stream, and so run in turn."""

import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.parallel.workers import follow


def _start(function, *arguments):
    """A daemon, so that a rank which fails cannot keep the others, and the tests, from ending."""
    result = Future()

    def run():
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def connect(size, network=None):
    """With a `network`, each rank's sockets are in a namespace of its own, named after the rank."""
    everyone = [Ranks(rank, size, sys.exit) for rank in range(size)]
    host = network.address("0") if network else "127.0.0.1"

    def at_home(ranks, function):
        return network.call(str(ranks.rank), function) if network else function()

    def meet(ranks):
        if ranks.rank:
            ranks.join(host, port)
        ranks.agree("test", {})
        ranks.connect(torch.device("cpu"))

    listener = at_home(everyone[0], lambda: socket.create_server((host, 0)))
    port = listener.getsockname()[1]
    at_home(everyone[0], lambda: everyone[0].host(listener))
    for met in [_start(at_home, ranks, lambda ranks=ranks: meet(ranks)) for ranks in everyone]:
        met.result(60)
    return everyone


@contextmanager
def split_engine(make_engine, size, network=None, **settings):
    """Gives rank 0's engine."""
    everyone = connect(size, network)
    settings |= {"tensor_parallel_size": size, "enforce_eager": True}

    def serve(ranks):
        follow(make_engine(ranks=ranks, **settings).worker, ranks)

    followers = [_start(serve, ranks) for ranks in everyone[1:]]
    leader = everyone[0]
    engine = make_engine(ranks=leader, **settings)
    try:
        yield engine
    finally:
        engine.worker.dismiss()
        for follower in followers:
            follower.result(60)
