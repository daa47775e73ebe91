import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer.models import MARKER_FLAGS, SMOLLM2, SMOLLM3, card_of, hub_folder, write_model
from tokenbus.infra.errors import StartupError
from tokenbus.stages.model.thinking_markers import CLOSING_SENTENCE


def test_flags_give_markers_of_several_tokens():
    markers = card_of(hub_folder(SMOLLM2), **MARKER_FLAGS).markers
    assert markers.start == (44, 17400, 46)
    assert markers.end == (9617, 17400, 46)
    assert markers.force == (5885, 314, 614, 30, 198, 9617, 17400, 46)
    assert markers.tool == (44, 19324, 79, 4350, 46)


def test_backslash_n_in_a_flag_is_a_newline():
    typed = MARKER_FLAGS | {"reasoning_force": r" Time is up.\n</think>"}
    assert card_of(hub_folder(SMOLLM2), **typed) == card_of(hub_folder(SMOLLM2), **MARKER_FLAGS)


def test_forced_phrase_ends_with_the_natural_end_even_where_they_would_merge():
    folder, phrase = hub_folder(SMOLLM2), "Done. </think>"
    markers = card_of(folder, **MARKER_FLAGS | {"reasoning_force": phrase}).markers
    tokenizer = m.load_vocab(folder).tokenizer
    assert tuple(tokenizer.encode(phrase).ids[-3:]) != markers.end
    assert markers.force[-3:] == markers.end
    assert tokenizer.decode(list(markers.force)) == phrase


def test_sentencepiece_markers_get_no_leading_space(tmp_path):
    pieces = ["▁", "\n", "[", "]", "▁[", "/"]
    tokenizer = Tokenizer(models.BPE({piece: rank for rank, piece in enumerate(pieces)}, [("▁", "[")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(write_model(tmp_path) / "tokenizer.json"))
    markers = card_of(tmp_path, reasoning_start="[]", reasoning_end="[/]").markers
    assert (markers.start, markers.end) == ((2, 3), (2, 5, 3))


def test_smollm3_needs_no_flags():
    card = card_of(hub_folder(SMOLLM3))
    markers, tokenizer = card.markers, m.load_vocab(hub_folder(SMOLLM3)).tokenizer
    assert (markers.start, markers.end, markers.tool) == ((128002,), (128003,), (128015,))
    assert list(markers.sentence) == tokenizer.encode(f"{CLOSING_SENTENCE}\n</think>").ids
    assert (card.tool_format, card.eos_token_ids, card.max_model_len) == ("hermes", (128012,), 65536)


@pytest.mark.parametrize(
    ("start", "end", "template", "line_break"),
    [
        ("<think>", "</think>", m.QWEN3, "\n"),
        ("<think>", "</think>", m.OPENING, "\n"),
        ("<think>", "</think>", m.GLM, ""),
        ("[THINK]", "[/THINK]", "[THINK]...[/THINK]", ""),
        ("<|channel>thought", "<channel|>", "{{ '<|channel>thought\\n' }}", "\n"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>analysis<|message|>", ""),
    ],
    ids=["qwen3", "always-open", "glm", "mistral", "gemma4", "harmony"],
)
def test_thinking_is_detected_with_its_layout(tmp_path, start, end, template, line_break):
    tags = re.findall(r"[<[].*?[]>]", start + end)
    served = m.Served(write_model(tmp_path, template, special=tags))
    markers = served.card.markers
    assert [*map(served.text, (markers.start, markers.end, markers.brief))] == [start, end, line_break + end]
    assert served.text(markers.sentence) == CLOSING_SENTENCE + line_break + end
    assert markers.channels == ("analysis" in start)


def test_a_model_that_does_not_reason_has_no_markers(tmp_path):
    assert card_of(hub_folder(SMOLLM2)).markers is None
    assert card_of(write_model(tmp_path, m.PLAIN, m.THINK_TOKENS)).markers is None


@pytest.mark.parametrize(
    ("template", "family", "start"),
    [(m.PLAIN, "qwen3", (258,)), (m.PLAIN, "gemma4", None), (m.QWEN3, "gemma4", (258,))],
)
def test_a_reasoning_parser_names_markers_that_no_template_mentions(tmp_path, template, family, start):
    markers = card_of(write_model(tmp_path, template, m.THINK_TOKENS), reasoning_parser=family).markers
    assert (markers and markers.start) == start


def test_another_template_does_not_stop_a_model_from_reasoning(tmp_path):
    folder = write_model(tmp_path, m.QWEN3, m.THINK_TOKENS)
    assert card_of(folder, chat_template=m.PLAIN).markers.start == (258,)


def test_flags_override_what_is_detected(tmp_path):
    folder = write_model(tmp_path, m.LLAMA3 + "{# </think> #}", m.THINK_TOKENS)
    assert card_of(folder).tool_format == "llama3_json"
    card = card_of(folder, reasoning_force="!</think>", tool_call_parser="hermes", served_model_name="mine")
    assert (card.markers.force, card.tool_format, card.name) == ((0, 259), "hermes", "mine")


PAIR = {"reasoning_start": "<a>", "reasoning_end": "</a>"}


@pytest.mark.parametrize(
    ("flags", "blamed"),
    [
        ({"reasoning_start": "|", "reasoning_end": "|"}, "--reasoning-start"),
        (PAIR | {"tool_call_start": "<a>"}, "--reasoning-start"),
        (PAIR | {"tool_call_start": "</"}, "--reasoning-end"),
        (PAIR | {"reasoning_force": "</a>\n"}, "--reasoning-force"),
        (PAIR | {"reasoning_force": "</a> so </a>"}, "--reasoning-force"),
        (PAIR | {"reasoning_force": "<call></a>", "tool_call_start": "<call>"}, "--reasoning-force"),
        ({"thinking_token_budget": 0}, "--thinking-token-budget"),
        ({"min_answer_tokens": 5}, "--min-answer-tokens"),
        ({"reasoning_force": "</think>"}, "--reasoning-force"),
        ({"max_model_len": 1025}, "1024"),
        ({"max_model_len": 0}, "--max-model-len"),
        ({"tool_call_parser": "xml"}, "hermes"),
        ({"chat_template": "no/such/file.jinja"}, "--chat-template"),
        ({"chat_template": "{% if %}"}, "--chat-template"),
    ],
)
def test_bad_flags_fail_in_one_line(tmp_path, flags, blamed):
    with pytest.raises(StartupError, match=blamed) as caught:
        m.Served(write_model(tmp_path), **flags)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"rope_scaling": None}, 1024),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}, 2048),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 4096),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 2048),
        (
            {"rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}},
            1024,
        ),
        ({"text_config": {"max_position_embeddings": 99}}, 99),
    ],
)
def test_context_length_follows_rope_scaling(tmp_path, config, length):
    folder = write_model(tmp_path, config=config)
    assert card_of(folder).max_model_len == length
    assert card_of(folder, max_model_len=length - 1).max_model_len == length - 1


def test_every_eos_id_counts(tmp_path):
    folder = write_model(tmp_path, config={"eos_token_id": 5}, generation={"eos_token_id": [7, 5, 300]})
    assert card_of(folder).eos_token_ids == (7, 5, 257)


def test_so_do_those_of_the_vision_model_around_a_decoder(tmp_path):
    folder = write_model(tmp_path, config={"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}})
    assert card_of(folder).eos_token_ids == (1, 106, 257)


def test_a_damaged_config_is_named(tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text("{")
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        card_of(tmp_path)


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("executor.sampling.grammar", "transformers"),
        ("structured_output.guidance", "torch"),
        ("tokenizer.stage", "torch"),
    ],
)
def test_no_stage_imports_more_than_it_needs(module, library):
    script = f"import sys, tokenbus.stages.model.config, tokenbus.stages.{module}; print(*sys.modules)"
    assert library not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
