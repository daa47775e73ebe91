"""Replies under faults, against those of an engine that had none."""

import asyncio
import os
import signal
from collections import Counter, defaultdict
from itertools import count, takewhile

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.stages.decoding.harness import Reply
from tests.stages.executor.fleet import CARD, EOS, MARKERS, fleet_of, join, new_engine, outcome
from tests.stages.executor.harness import make_job, random_tokens, save_model
from tests.support.servers import eventually, frozen
from tokenbus.infra.bus import SAMPLED
from tokenbus.schemas import quarantine
from tokenbus.schemas.control import Claim, ClaimVerdict, EndThinkingReq, StopReq, output_spec
from tokenbus.schemas.ids import new_request_id, sample_id
from tokenbus.schemas.outputs import BatchTokenIDOutput
from tokenbus.schemas.params import LogprobParams, TextParams, ThinkingParams
from tokenbus.schemas.requests import Sample
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.executor.io.commands import Past
from tokenbus.stages.executor.io.takeover import History, _feed
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.stage import OutputProcessor

pytestmark = pytest.mark.anyio

CALL = r'<tool_call>\{"name": "[a-z]{3}", "arguments": \{"q": "[a-z]{6}"\}\}</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path)
    return path


@pytest.fixture(scope="module")
def alone(folder):
    """Runs jobs without a bus, and passes them to a new attempt after the given steps."""
    vocab, engine = Vocab.load(folder), new_engine(folder, max_num_seqs=16, max_num_batched_tokens=32)

    def run(jobs, crashes=(), end_thinking=None):
        processor, detokenizer = OutputProcessor(vocab, CARD), Detokenizer(vocab, CARD)
        log, replies, by_rid = [], defaultdict(Reply), {job.rid: job for job in jobs}

        def send(message):
            log.append(message)
            for output in processor.handle(message, len(log)):
                if isinstance(output, BatchTokenIDOutput):
                    join(replies, detokenizer.handle(output, len(log)))
                elif isinstance(output, ClaimVerdict):
                    take_over(output)
                else:
                    for rid in output.rids:
                        (engine.stop if isinstance(output, StopReq) else engine.end_thinking)(rid)

        def take_over(verdict):
            history, job = History(verdict), by_rid[verdict.rid]
            for position, message in enumerate(log[:-1], 1):
                _feed(dict.fromkeys(history.outputs, history), message, position)
            pasts = {at.rid: Past(history.result()[at.rid], at) for at in verdict.samples}
            samples = [sample for sample in job.samples if sample.rid in pasts]
            engine.add(replace(job, samples=samples), verdict.attempt, pasts)

        def claim_all():
            for job in jobs:
                rids = [sample.rid for sample in job.samples]
                send(Claim(rid=job.rid, route="test", rids=rids, executor="", spec=output_spec(job, CARD)))

        claim_all()
        for step in takewhile(lambda _: engine.busy, count()):
            if step == end_thinking:
                send(EndThinkingReq(rid=jobs[0].rid, route="test", rids=[jobs[0].rid]))
            rows = engine.step()
            if step in crashes:
                claim_all()
                rows = replace(rows, token_ids=[[9] * len(tokens) for tokens in rows.token_ids])  # void
            send(rows)
        return [replies[sample.rid] for job in jobs for sample in job.samples]

    return run


@pytest.fixture
async def fleet(broker, folder):
    async with fleet_of(broker, folder) as running:
        yield running


def job(max_tokens=40, n=1, prompt=None, **fields):
    request, prompt = new_request_id(), prompt or random_tokens(12, max_tokens, 190)
    samples = [Sample(rid=sample_id(request, index), seed=max_tokens + index) for index in range(n)]
    return replace(make_job(prompt, max_tokens, **fields), rid=samples[0].rid, samples=samples)


def thinker(max_tokens=40, budget=14, **fields):
    text = TextParams(split_reasoning=True)
    return job(
        max_tokens, prompt=[5, *MARKERS.start], thinking=ThinkingParams(budget=budget), text=text, **fields
    )


def every_kind():
    def grammar(pattern):
        return {
            "sampling": {"grammar": LLMatcher.grammar_from_regex(pattern)},
            "stop": {"eos_token_ids": [EOS]},
        }

    long, scored = random_tokens(100, 1, 190), LogprobParams(top=2, prompt_from=0)
    return [
        job(60, n=4, stop={"token_ids": list(range(12))}),
        job(41, logprobs=LogprobParams(top=2)),
        job(42, sampling={"repetition_penalty": 1.5, "frequency_penalty": 1.0, "temperature": 0.3}),
        job(43, stop={"strings": ["a", "b", "c"], "token_ids": [7], "min_tokens": 20}),
        thinker(),
        thinker(50, **grammar("[a-f]{12}")),
        job(90, text=TextParams(parse_tools=True, split_reasoning=True), **grammar(CALL)),
        job(5, prompt=long, logprobs=scored),
        job(0, prompt=long[::-1], logprobs=scored),
    ]


def same(replies, expected):
    assert [outcome(reply) for reply in replies] == [outcome(reply) for reply in expected]


def test_a_takeover_at_any_step_changes_nothing(alone):
    jobs = every_kind()
    expected = alone(jobs)
    assert {reply.finish.reason for reply in expected} == {"stop", "length", "tool_calls"}
    assert len({len(reply.tokens) for reply in expected[:4]}) > 2
    same(alone(jobs, crashes=range(2, 400, 11)), expected)
    for one in jobs:
        same(alone([one], crashes=range(2, 400, 5)), alone([one]))


@pytest.mark.parametrize("crash", [7, 8, 9, 11, 14])
def test_end_thinking_outlasts_its_holder(alone, crash):
    jobs = [thinker(budget=100)]
    expected = alone(jobs, end_thinking=6)
    assert expected[0].finish.reasoning_end == "requested"
    same(alone(jobs, crashes=[crash], end_thinking=6), expected)


async def begin(fleet, jobs, tokens=5):
    for one in jobs:
        await fleet.bus.send(one)
    await eventually(lambda: len(fleet.of(jobs[-1])[0].tokens) >= tokens)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
async def test_another_executor_finishes_the_jobs(fleet, alone, fault):
    jobs = [*every_kind(), job(200)]
    first, _ = await fleet.join(pace=0.02)
    await begin(fleet, jobs)
    os.kill(first.pid, fault)
    await eventually(lambda: first.exitcode is not None)
    assert first.exitcode == (0 if fault == signal.SIGTERM else -fault)
    await fleet.join()
    same(await fleet.finish(*jobs), alone(jobs))


async def test_a_frozen_holder_that_wakes_drops_its_job_and_leaves_it_queued(fleet, alone):
    work = job(240)
    first, name = await fleet.join(pace=0.1)
    await begin(fleet, [work], 2)
    with frozen(first.pid):
        second, _ = await fleet.join(pace=0.1)
        await eventually(lambda: len(fleet.claims) >= 2)
    await eventually(lambda: (status := fleet.status(name)) and status.activity == "idle")
    assert fleet.status(name).tables == {"jobs": 0, "samples": 0}
    for process in (first, second):
        process.kill()
    await fleet.join()
    same(await fleet.finish(work), alone([work]))


async def test_a_second_copy_of_a_job_that_is_begun_or_finished_is_harmless(fleet, alone):
    work = job(150, n=2)
    await fleet.join(slots=2, pace=0.02)
    await begin(fleet, [work])
    await fleet.join(pace=0.02)
    await fleet.bus.send(work)
    same(await fleet.finish(work), alone([work]))
    await fleet.bus.send(work)
    same(await fleet.finish(work), alone([work]))


async def test_tokens_that_the_log_has_discarded_are_an_error(fleet):
    work, bus = job(200), fleet.bus
    first, _ = await fleet.join(pace=0.02)
    await begin(fleet, [work])
    first.kill()
    await bus.link.js.purge_stream(bus.streams.stream(SAMPLED), seq=3)
    await fleet.join()
    [reply] = await fleet.finish(work)
    assert reply.finish.failure.code == "history_lost"


async def test_a_stuck_executor_gives_up_its_jobs(fleet, alone):
    work = job()
    _, name = await fleet.join(hang_on=(work.rid, 9), stalled_after=1.0)
    await begin(fleet, [work], 9)
    await eventually(lambda: fleet.status(name).activity == "stalled")
    await fleet.join()
    same(await fleet.finish(work), alone([work]))


@pytest.mark.parametrize("offset", [0, 20])
async def test_a_request_that_kills_executors_fails_alone(fleet, alone, offset):
    poison, mates = job(), [job(100, n=2), thinker(101), job(102)]
    for one in (mates[0], poison, *mates[1:]):
        await fleet.bus.send(one)
    while not fleet.of(poison)[0].finish:
        process = await asyncio.to_thread(fleet.spawn, exit_on=(poison.rid, offset))
        await eventually(lambda: process.exitcode or fleet.of(poison)[0].finish, 120)  # noqa: B023
    failed, *others = await fleet.finish(poison, *mates)
    assert (failed.finish.failure.status, failed.finish.failure.code) == (500, "quarantined")
    assert len(fleet.processes) > quarantine.SUSPECT_AFTER + quarantine.EXECUTOR.guilty_after
    same(others, alone(mates))


async def test_an_idle_executor_is_served_before_a_busy_one_looks_ahead(fleet):
    _, busy = await fleet.join(slots=1, pace=0.1)
    await begin(fleet, [job(240)], 1)
    idle = [(await fleet.join(pace=0.1))[1] for _ in range(2)]
    for sent in range(2, 22):
        await fleet.bus.send(job(240))
        await eventually(lambda: len(fleet.claims) >= sent)  # noqa: B023
    shares = Counter(claim.executor for claim in fleet.claims[1:])
    assert shares[busy] < 5 < min(shares[name] for name in idle)
