"""A request is sent again when it is lost, and never when it only waits."""

import pytest

from tests.gateway.calls import completion
from tests.gateway.stand import STOP, events_of, state_for, text_of
from tokenbus.gateway.dispatch.watchdog import OVERTAKE_ROUNDS, SUSPECT_ROUNDS, Watchdog
from tokenbus.infra.bus import PARTITIONS
from tokenbus.infra.runtime.heartbeat import Vitals
from tokenbus.infra.runtime.tokenizer_worker import LARGE_BATCH
from tokenbus.schemas.ids import new_request_id, partition_of
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, TokenizerVerdict, TokenPrompt


def submit(watchdog, accepted=True, priority=0, prompts=1, subqueue=0, partition=0):
    request = GenerateReqInput(
        rid=next(rid for rid in iter(new_request_id, None) if partition_of(rid, PARTITIONS) == partition),
        route="route",
        prompts=[TokenPrompt(token_ids=[1])] * prompts,
        seed=0,
        options=GenerateOptions(),
        priority=priority,
        subqueue=subqueue,
        received_time=0.0,
    )
    state = state_for(request)
    watchdog.add(state, request)
    if accepted:
        state.on_verdict(TokenizerVerdict(rid=request.rid, route="route"))
    return state


def rounds(watchdog, count=5 * SUSPECT_ROUNDS, idle=(), healthy=True, delayed=False):
    return [state for _ in range(count) for state in watchdog.lost(idle, healthy=healthy, delayed=delayed)]


def test_waiting_behind_earlier_or_more_urgent_work_is_not_a_loss():
    watchdog = Watchdog()
    earlier, batch = submit(watchdog), submit(watchdog, prompts=3)
    submit(watchdog, accepted=False)
    assert rounds(watchdog) == []
    watchdog.on_claims([earlier.samples[0].rid, batch.samples[0].rid])
    assert rounds(watchdog) == []

    watchdog = Watchdog()
    submit(watchdog)
    rounds(watchdog, OVERTAKE_ROUNDS + 1)
    watchdog.on_claims([submit(watchdog, priority=1).samples[0].rid])
    assert rounds(watchdog) == []


def test_only_a_request_that_has_begun_and_gone_silent_is_stalled():
    watchdog = Watchdog()
    _, silent, running = (submit(watchdog) for _ in range(3))
    watchdog.on_claims([silent.samples[0].rid])
    for offset in range(SUSPECT_ROUNDS + 1):
        assert watchdog.stalled() == []
        running.on_row(running.samples[0], 1, offset, [1], "a", "", 0, None)
        rounds(watchdog, 1)
    assert watchdog.stalled() == [silent]


def test_being_passed_by_another_key_or_while_a_tokenizer_delays_requests_is_not_a_loss():
    watchdog = Watchdog()
    costly, batch = submit(watchdog, accepted=False), submit(watchdog, prompts=LARGE_BATCH + 1)
    rounds(watchdog, OVERTAKE_ROUNDS + 1)
    watchdog.on_claims([submit(watchdog, subqueue=1).samples[0].rid])
    assert rounds(watchdog) == []
    watchdog.on_claims([submit(watchdog).samples[0].rid])
    assert rounds(watchdog, delayed=True) + rounds(watchdog) == []
    watchdog.on_claims([submit(watchdog).samples[0].rid])
    assert rounds(watchdog) == [costly, batch]


def test_a_partition_that_lags_behind_another_has_lost_nothing():
    watchdog = Watchdog()
    submit(watchdog)
    rounds(watchdog, OVERTAKE_ROUNDS + 1)
    watchdog.on_claims([submit(watchdog, partition=1).samples[0].rid])
    assert rounds(watchdog) == []


def test_an_unclaimed_job_is_sent_again_once_for_being_overtaken():
    watchdog = Watchdog()
    lost, taken, unread = submit(watchdog, prompts=2), submit(watchdog), submit(watchdog, accepted=False)
    watchdog.on_claims([lost.samples[0].rid, taken.samples[0].rid])
    rounds(watchdog, OVERTAKE_ROUNDS + 1)
    later = submit(watchdog)
    later.on_row(later.samples[0], 1, 0, [1], "a", "", 0, None)
    watchdog.remove(later)
    assert rounds(watchdog) == [lost, unread]


def test_idle_workers_mean_a_loss_only_while_all_stages_are_well():
    watchdog = Watchdog()
    queued, unread = submit(watchdog), submit(watchdog, accepted=False)
    assert rounds(watchdog, idle={"executor", "tokenizer"}, healthy=False) == []
    assert rounds(watchdog, SUSPECT_ROUNDS, idle={"executor"}) == [queued]
    assert rounds(watchdog, SUSPECT_ROUNDS, idle={"tokenizer"}) == [unread]


@pytest.mark.anyio
async def test_a_job_that_vanished_is_sent_again_and_answered(stand):
    await stand.play("executor")
    for stage in ("output-processor", "detokenizer"):
        await stand.play(stage, lambda: Vitals(partitions=dict.fromkeys(range(PARTITIONS), 0)))
    request, response = await stand.begin(await stand.gateway(), completion(stream=True))
    assert await stand.next_request() == request
    await stand.accept(request)
    await stand.say(request, (0, 0, "a", STOP))
    assert text_of(events_of((await response.aread()).decode())) == "a"
