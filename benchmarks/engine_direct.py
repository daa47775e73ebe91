"""Drives the engine in this process, with no bus and no other stage: what `tokenbus bench` is compared with.

    python benchmarks/engine_direct.py models/qwen3-8b solo chat reasoning prefill
    python benchmarks/engine_direct.py models/qwen3-8b --profile reasoning
    python benchmarks/engine_direct.py models/qwen3-0.6b --scaling
    python benchmarks/engine_direct.py models/qwen3-0.6b --port 8000

--profile lists where the GPU's time goes. --scaling shows the host's cost a token, without its waits for
the device, as outputs and the queue grow tenfold. --port streams completions from a bare socket, one at a
time, so that the engine and the server can be timed by the same client.
"""

import argparse
import gc
import itertools
import json
import socket
import statistics
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from tokenbus.cli.bench.workloads import WORKLOADS, Workload
from tokenbus.infra.settings import Settings
from tokenbus.schemas.params import SamplingParams, StopParams, ThinkingParams
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.worker.device import Fence
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

_ids = itertools.count()


def job_of(body):
    sample, budget = Sample(rid=str(seed := next(_ids)), seed=seed), body.get("thinking_token_budget")
    return TokenizedGenerateReqInput(
        rid=sample.rid,
        route="direct",
        input_ids=body["prompt"],
        samples=[sample],
        sampling=SamplingParams(
            **{name: body[name] for name in ("temperature", "top_k", "top_p") if name in body}
        ),
        stop=StopParams(max_tokens=body["max_tokens"]),
        thinking=None if budget is None else ThinkingParams(budget=budget),
    )


def drive(engine, card, workload):
    """A closed loop, as the HTTP client's is. Returns the seconds, and each request's to its first token."""
    opening = list(card.markers.start) if workload.thinks else []
    jobs, turns = [job_of(body) for body in workload.bodies(opening, {})], workload.turns
    firsts = iter(jobs[::turns])
    next_turn = {job.rid: jobs[at] for at, job in enumerate(jobs, 1) if at % turns}
    started, waits = {}, []

    def start(after=None):
        if job := next_turn.get(after) or next(firsts, None):
            started[job.rid] = time.perf_counter()
            engine.add(job, attempt=0)

    begun = time.perf_counter()
    for _ in range(workload.streams):
        start()
    while engine.busy:
        batch = engine.step()
        if 0 in batch.offsets:
            new = (rid for rid, offset in zip(batch.rids, batch.offsets, strict=True) if offset == 0)
            waits += [time.perf_counter() - started[rid] for rid in new]
        for rid in engine.take_ended():
            start(after=rid)
    return time.perf_counter() - begun, waits


def report_speed(engine, card, name):
    workload = WORKLOADS[name]
    before, (seconds, waits), after = engine.stats(), drive(engine, card, workload), engine.stats()
    output, prompt, cached = (
        (getattr(after, count) - getattr(before, count)) / seconds
        for count in ("generation_tokens", "prompt_tokens", "prefix_cache_hits")
    )
    print(
        f"{name}: {output:.1f} output and {prompt:.0f} prompt tokens a second, {cached / prompt:.1%} cached, "
        f"the first after {1e3 * statistics.median(waits):.2f} ms"
    )


def report_profile(engine, card, name):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        drive(engine, card, replace(WORKLOADS[name], requests=WORKLOADS[name].streams))
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total = sum(kernel.device_time_total for kernel in kernels)
    print(
        f"{name}:", ", ".join(f"{one.key[:24]} {one.device_time_total / total:.1%}" for one in kernels[:12])
    )


def report_scaling(engine, card):
    waited, wait = 0.0, Fence.wait

    def timed_wait(fence):
        nonlocal waited
        before = time.perf_counter()
        wait(fence)
        waited += time.perf_counter() - before

    # All requests are handed over at once, so those beyond the slots wait in the scheduler.
    for requests, output in [(64, 400), (64, 4000), (512, 40), (2816, 40)]:
        waited = 0.0
        with mock.patch.object(Fence, "wait", timed_wait):
            seconds, _ = drive(
                engine, card, Workload(requests, requests, 32, output, WORKLOADS["reasoning"].options)
            )
        print(
            f"{requests} requests of {output} tokens: "
            f"{1e6 * (seconds - waited) / (requests * output):.2f} us a token"
        )


def serve(engine, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        print(f"Listening on http://127.0.0.1:{port}", flush=True)
        while True:
            with listener.accept()[0] as client, client.makefile("rb") as request:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                lines = itertools.takewhile(bytes.strip, request)
                length = sum(int(line[15:]) for line in lines if line.lower().startswith(b"content-length:"))
                for piece in answer(engine, request.read(length)):
                    client.sendall(piece.encode())


def answer(engine, body):
    head = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
    if not body:
        yield head + '{"data": [{"id": "direct"}]}'
        return
    engine.add(job_of(json.loads(body)), attempt=0)
    yield head
    count = 0
    while engine.busy:
        for tokens in engine.step().token_ids:
            count += len(tokens)
            yield f'data: {{"choices": [{{"text": "{tokens}"}}]}}\n\n'
    yield f'data: {{"choices": [], "usage": {{"completion_tokens": {count}}}}}\n\ndata: [DONE]\n\n'


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a model folder; its weights are not read")
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--profile", nargs="+", default=[], choices=WORKLOADS)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    folder = arguments.folder
    settings = Settings(model=str(folder), load_format="dummy", max_model_len=16384, max_num_seqs=256)
    vocab = Vocab.load(folder)
    card = load_card(settings, folder, vocab)
    engine = load_engine(settings, card, folder, vocab, name="direct", progress=lambda _: None)
    drive(engine, card, Workload(16, 16, 128, 16, WORKLOADS["reasoning"].options))
    gc.freeze()  # as the server does
    for name in arguments.workloads:
        report_speed(engine, card, name)
    if arguments.scaling:
        report_scaling(engine, card)
    for name in arguments.profile:
        report_profile(engine, card, name)
    if arguments.port:
        serve(engine, arguments.port)


if __name__ == "__main__":
    main()
