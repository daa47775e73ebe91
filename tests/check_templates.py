"""Checks real chat templates: `python -m tests.check_templates FOLDER`, for a folder of `.jinja` files.

Each must render as transformers renders it. And an assistant's turn, as the template writes it, must come out
of the output stages as the same reasoning, text and calls, however it is divided into tokens and messages.
"""

import json
import random
import sys
import tempfile
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from tests.stages.decoding.harness import Stages
from tests.stages.formats.families import serve
from tests.stages.tokenizer.models import chat, tool
from tests.stages.tokenizer.rendering import check_rendering
from tokenbus.stages.model.vocab import Vocab

QUESTION = {"role": "user", "content": "Is it warm?"}
REASONING, TEXT = "Two places, so\n\ntwo calls.", "I will look at <b>both</b>."
WEATHER = {"city": 'Köln 🦊\n"north" {side}', "days": 3, "exact": True, "zip": "50667"}
PLOT = {"note": None, "points": [{"label": "a,b: c", "x": -0.5}, {"x": 2}], "title": ""}
CALLS = [("get_weather", WEATHER), ("charts.plot", PLOT)]


def _tool(name, **types):
    properties = {key: {"type": kind, "description": "Any."} for key, kind in types.items()}
    return tool(name, {"type": "object", "properties": properties}, description="Any.")


TOOLS = [
    _tool("get_weather", city="string", days="integer", exact="boolean", zip="string"),
    _tool("charts.plot", note=["string", "null"], points="array", title="string"),
]


def _rendered(template, messages, **options):
    """None if the template raises."""
    try:
        variables = {"bos_token": "<s>", "eos_token": "</s>"} | options
        return render_jinja_template([messages], TOOLS, chat_template=template, **variables)[0][0]
    except Exception:
        return None


def _messages(reasoning, text, calls):
    """The ways in which templates take one turn."""
    for encode in (dict, json.dumps):
        functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
        entries = [{"id": f"call{n:05}", "type": "function", "function": f} for n, f in enumerate(functions)]
        message = {"role": "assistant"} | ({"tool_calls": entries} if calls else {})
        thought = dict.fromkeys(("reasoning_content", "thinking"), reasoning) if reasoning else {}
        blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
        for content in (text, None, blocks) if reasoning else (text, None):
            yield message | thought | {"content": content}


def _turn(template, reasoning, text, calls):
    """The template's variables, and what a model that follows it writes. None if it leaves out a part."""
    for message in _messages(reasoning, text, calls):
        for variables in ({"enable_thinking": True}, {"enable_thinking": False}, {}):
            prompt = _rendered(template, [QUESTION], add_generation_prompt=True, **variables)
            whole = _rendered(template, [QUESTION, message], **variables) or ""
            shared = commonprefix([prompt, whole])  # noqa: RUF071
            turn = whole.removeprefix(shared.removesuffix("<"))
            parts = (reasoning, text, *(name for name, _ in calls))
            if not all(part in turn for part in parts) or "'type': 'thinking'" in turn:
                continue
            if whole.startswith(prompt):
                return variables, turn
            if not variables and prompt.rstrip().endswith("<think>"):  # Its history has no thinking.
                return variables, "</think>" + turn
    return None


def _divided(vocab, ids, rng):
    """A vocabulary in which runs of ordinary tokens are merged at random, and the text's ids in it."""
    pieces, merged, added = list(vocab.pieces), [], vocab.tokenizer.get_added_tokens_decoder()
    for index, token in enumerate(ids):
        follows_text = index > 0 and ids[index - 1] not in added and token not in added
        in_marker = any(each in added for each in ids[max(index - 10, 0) : index])  # such as a channel's name
        if follows_text and not in_marker and rng.random() < 0.7:
            pieces.append(pieces[merged[-1]] + pieces[token])
            merged[-1] = len(pieces) - 1
        else:
            merged.append(token)
    return Vocab(vocab.tokenizer, pieces, vocab.special_ids, vocab.byte_ids, vocab.strips_space), merged


def reply_to(served, job, ids, rng=None):
    """Through both output stages. With `rng`, in random tokens and rows, and with restarts between them."""
    vocab, ids = _divided(served.vocab, ids, rng) if rng else (served.vocab, ids)
    stages = Stages(vocab, card=served.card)
    stages.claim_job(job)
    cuts = sorted(rng.sample(range(1, len(ids)), rng.randrange(len(ids) // 2))) if rng else range(1, len(ids))
    for start, stop in pairwise([0, *cuts, len(ids)]):
        stages.row(start, ids[start:stop], rid=job.rid)
        if rng and rng.random() < 0.2:
            stages.restart()
    return stages.replies[job.rid]


def check_parsing(template, folder, divisions):
    """Returns the turns that the template can write, as (has reasoning, has text, number of calls)."""
    checked = []
    end_of_turn = _turn(template, "", TEXT, [])[1].partition(TEXT)[2].partition("\n")[0]
    for special in (True, False):
        served = serve(folder / str(special), template, special, end_of_turn)
        turns = [(r, t, CALLS[:n]) for n in (2, 1, 0) for r in (REASONING, "") for t in (TEXT, "") if t or n]
        for reasoning, text, calls in turns:
            written = _turn(template, reasoning, text, calls)
            if written is None or (text and written == _turn(template, text, "", calls)):
                continue  # In the second case, it writes text beside a call as reasoning.
            variables, turn = written
            job = served.job(chat(QUESTION, tools=TOOLS, template_kwargs=variables), max_tokens=2000)
            ids = [*served.ids(turn), served.card.eos_token_ids[0]]
            for seed in range(divisions):
                reply = reply_to(served, job, ids, random.Random(seed) if seed else None)
                found = [(name, json.loads(arguments)) for _, name, arguments in reply.calls]
                got = (reply.reasoning, reply.text, found, reply.finish.reason)
                wanted = (reasoning, text, calls, "tool_calls" if calls else "stop")
                assert got == wanted, f"{turn!r} gives {got}"
            checked.append((bool(reasoning), bool(text), len(calls)))
    return sorted(set(checked))


def main(folder):
    failed = False
    for path in sorted(Path(folder).glob("*.jinja")):
        template = path.read_text()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                turns = check_parsing(template, Path(scratch), divisions=20)
            check_rendering(template)
        except AssertionError as error:
            failed = True
            print(f"{path.stem}: FAILED: {error}")
        else:
            print(f"{path.stem}: renders, and parses back {len(turns)} kinds of turn")
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
