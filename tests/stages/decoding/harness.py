"""Two real tokenizers, and both output stages joined without a bus."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, normalizers

from tokenbus.infra.settings import DEMO_MODEL
from tokenbus.schemas.control import AbortReq, Claim, ClaimVerdict, output_spec
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.outputs import BatchSampledOutput, BatchTokenIDOutput, Finish, Logprob, PositionLogprobs
from tokenbus.schemas.params import StopParams, TextParams
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.stage import OutputProcessor

EOS = 2  # in both vocabularies
APPLE = 11977


@cache
def smollm():
    path = try_to_load_from_cache(DEMO_MODEL, "tokenizer.json") or hf_hub_download(
        DEMO_MODEL, "tokenizer.json"
    )
    return Vocab.load(Path(path).parent)


@cache
def sentencepiece():
    """Built as Llama 2's and Mistral's are."""
    merges = [("▁", "a"), ("▁", "▁"), ("a", "b"), ("▁a", "b"), ("b", "▁")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<é"]
    tokens += ["".join(pair) for pair in merges]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|python_tag|>"])
    return Vocab.from_tokenizer(tokenizer, size=tokenizer.get_vocab_size() + 3)


def encode(text, vocab=None):
    return (vocab or smollm()).tokenizer.encode(text, add_special_tokens=False).ids


def markers_of(start="<think>", end="</think>", phrase=" Time is up.\n", tool="<tool_call>"):
    start, end, phrase, tool = (tuple(encode(text)) for text in (start, end, phrase, tool))
    return Markers(
        start=start, end=end, force=phrase + end, tool=tool, tool_closer=tuple(encode("</tool_call>"))
    )


def logprobs_of(tokens):
    return [
        PositionLogprobs(token=Logprob(token_id=t, logprob=-t / 8), top=[Logprob(token_id=5, logprob=-0.5)])
        for t in tokens
    ]


@dataclass
class Reply:
    """A sample's text rows, joined."""

    tokens: list = field(default_factory=list)
    reasoning: str = ""
    text: str = ""
    reasoning_tokens: int = 0
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    finish: Finish | None = None


class Stages:
    def __init__(self, vocab=None, markers=None, tool_format="hermes", card=None):
        self.vocab = vocab or smollm()
        self.card = card or ModelCard(
            name="model",
            source="model",
            vocab_size=len(self.vocab.pieces),
            max_model_len=1 << 20,
            eos_token_ids=(EOS,),
            markers=markers,
            tool_format=tool_format,
        )
        self.processor = OutputProcessor(self.vocab, self.card)
        self.detokenizer = Detokenizer(self.vocab, self.card)
        self.position = 0
        self.attempts = {}
        self.judged = []
        self.control = []
        self.verdicts = []
        self.aborts = []
        self.replies = {}

    def claim(self, rid="a", prompt=(1,), thinking=None, text=None, **stop):
        stop = StopParams(**{"max_tokens": 1000, "eos_token_ids": [EOS], **stop})
        job = TokenizedGenerateReqInput(
            rid=rid,
            route="r",
            input_ids=list(prompt),
            samples=[],
            stop=stop,
            thinking=thinking,
            text=text or TextParams(),
        )
        return self.claim_job(job)

    def claim_job(self, job):
        rid = job.rid
        self.send(Claim(rid=rid, route="r", rids=[rid], executor="e", spec=output_spec(job, self.card)))
        self.attempts[rid] = self.position
        return self.position

    def row(self, offset, tokens, extras=None, rid="a", attempt=None):
        self.rows((rid, offset, tokens, extras), attempt=attempt)
        return self.replies.get(rid)

    def rows(self, *rows, attempt=None):
        rids, offsets, tokens, extras = map(list, zip(*rows, strict=True))
        attempts = [attempt or self.attempts.get(rid, 0) for rid in rids]
        routes = ["r"] * len(rids)
        self.send(
            BatchSampledOutput(
                rids=rids, routes=routes, attempts=attempts, offsets=offsets, token_ids=tokens, extras=extras
            )
        )

    def stream(self, tokens, size=1):
        for offset in range(0, len(tokens), size):
            self.row(offset, tokens[offset : offset + size])
        return self.replies["a"]

    def send(self, message):
        self.position += 1
        for output in self.processor.handle(message, self.position):
            if isinstance(output, BatchTokenIDOutput):
                self.judged.append(output)
                self.detokenize(output)
            elif isinstance(output, ClaimVerdict):
                self.verdicts.append(output)
            else:
                self.control.append(output)

    def detokenize(self, judged):
        for batch in self.detokenizer.handle(judged, self.position):
            if isinstance(batch, AbortReq):
                self.aborts.append(batch)
                continue
            for row, rid in enumerate(batch.rids):
                self._join(self.replies.setdefault(rid, Reply()), batch, row)

    def restart(self):
        processor, detokenizer = OutputProcessor(self.vocab, self.card), Detokenizer(self.vocab, self.card)
        processor.restore(self.processor.snapshot())
        detokenizer.restore(self.detokenizer.snapshot())
        self.processor, self.detokenizer = processor, detokenizer

    @staticmethod
    def _join(reply, batch, row):
        assert reply.finish is None, "a row came after the finish"
        assert batch.offsets[row] == len(reply.tokens) or batch.extras[row].finish.reason == "error"
        assert batch.reasoning_tokens[row] >= reply.reasoning_tokens
        reply.tokens += batch.token_ids[row]
        reply.reasoning += batch.reasonings[row]
        reply.text += batch.texts[row]
        reply.reasoning_tokens = batch.reasoning_tokens[row]
        if (extras := batch.extras[row]) is not None:
            reply.logprobs += extras.logprobs
            reply.prompt_logprobs += extras.prompt_logprobs
            reply.finish = extras.finish
            join_calls(reply.calls, extras.tool_calls)


def join_calls(calls, deltas):
    """Gathers [id, name, arguments] as a client does, and checks that id and name come once."""
    for delta in deltas:
        if delta.index == len(calls):
            assert delta.id and delta.name
            calls.append([delta.id, delta.name, delta.arguments])
        else:
            assert (delta.index, delta.id, delta.name) == (len(calls) - 1, None, None)
            calls[-1][2] += delta.arguments
