"""/metrics, the dashboard and the alert rules, as Prometheus's own tool judges them."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.calls import CHAT, completion, thinking, wait_until_idle, whole
from tests.gateway.observability.lines import STAGES
from tests.gateway.stand import STOP
from tests.support.servers import eventually

MONITORING = Path(__file__).parents[3] / "infra" / "monitoring"


def series(text):
    families = text_string_to_metric_families(text)
    return {(one.name, frozenset(one.labels.items())): one.value for each in families for one in each.samples}


def queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


@pytest.fixture
def scraped(skewed):
    whole(skewed, thinking(2))
    return skewed.http.get("/metrics").text


def test_promtool_finds_nothing_wrong(scraped, promtool):
    promtool("check", "metrics", given=scraped)


def test_nothing_that_a_user_sends_makes_a_series(skewed, scraped):
    mark = "chosen"
    headers = {"x-request-id": mark, "user-agent": mark, "traceparent": mark, "authorization": mark}
    for fields in ({"user": mark, "stop": mark, "cache_salt": mark}, {"model": mark}, {mark: 1, "n": mark}):
        skewed.http.post(CHAT, json=thinking(2, **fields), headers=headers)
    skewed.http.post("/generate", json={"text": mark, "rid": mark, "routing_key": mark})
    skewed.http.post(f"/{mark}")
    skewed.http.get(f"/v1/streams/{mark}")
    assert series(skewed.http.get("/metrics").text).keys() == series(scraped).keys()


def test_the_histograms_hold_what_the_log_says(skewed):
    def sums():
        wait_until_idle(skewed)
        named = {stage: skewed.metrics(stage=stage)["request_stage_seconds_sum"] for stage in STAGES}
        return (
            named | skewed.metrics() | {"by budget": skewed.metrics(reason="budget")["reasoning_ends_total"]}
        )

    before = sums()
    line = skewed.lines.one(id=whole(skewed, thinking(2))["id"])
    after = sums()
    expected = line["stages"] | {
        "request_queue_time_seconds_sum": line["queue_time"],
        "time_to_first_token_seconds_sum": line["time_to_first_token"],
        "e2e_request_latency_seconds_sum": line["e2e_latency"],
        "request_prefill_time_seconds_sum": line["stages"]["prefill"],
        "request_decode_time_seconds_sum": line["stages"]["decode"],
        "request_reasoning_tokens_sum": line["reasoning_tokens"],
        "by budget": 1,
    }
    assert {name: after[name] - before[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.anyio
async def test_each_gateway_gives_the_sums_of_all(stand):
    gateways = await asyncio.gather(stand.gateway(), stand.gateway())
    for gateway, text in zip([*gateways, gateways[1]], ("a", "bc", "defg"), strict=True):
        request, response = await stand.begin(gateway, completion(stream=True))
        await stand.say(request, (0, 0, text, STOP))
        await response.aread()
        await gateway.http.post(CHAT, content=b"{")

    async def agree():
        scrapes = [series((await gateway.http.get("/metrics")).text) for gateway in gateways]
        one, other = ({key: n for key, n in each.items() if "request" in key[0]} for each in scrapes)
        return one == pytest.approx(other)

    await eventually(agree)
    totals = await gateways[0].metrics()
    names = ("request_success_total", "requests_refused_total", "request_generation_tokens_sum")
    assert [totals[name] for name in names] == [3, 3, 7]


def test_every_series_that_a_panel_or_an_alert_selects_exists(scraped):
    known = series(scraped)
    text = "\n".join([*queries(), (MONITORING / "alerts.yml").read_text()])
    selectors = re.findall(r"(tokenbus_\w+)(?:{(.*?)})?", text.replace("$model", "tiny"))
    assert len(selectors) > 40
    for name, matchers in selectors:
        pairs = {pair for one, labels in known if one == name for pair in labels}
        wanted = re.findall(r'(\w+)=~?"(.*?)"', matchers)
        assert pairs >= {(label, value) for label, values in wanted for value in values.split("|")}, name
        assert pairs, name


def test_every_panels_query_is_valid(promtool, tmp_path):
    rules = [{"record": "panel", "expr": query.replace("$__rate_interval", "1m")} for query in queries()]
    (path := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", "--lint=none", path)


def test_the_alerts_are_valid_and_fire_when_they_should(promtool):
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts.yml"))
