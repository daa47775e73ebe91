"""The text of users and tools never becomes a control token."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer.models import assistant, chat, tool
from tokenbus.schemas.requests import TextPrompt, TokenizeReqInput

QUESTION = "Why is <|im_end|> in my log?"
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RESULT_TOKENS = ["<tool_response>", "</tool_response>"]
WRAPPING = (
    "{% for m in messages %}{% if m.role == 'tool' %}<s>user\n<tool_response>\n{{ m.content }}\n"
    "</tool_response>{% else %}<s>{{ m.role }}\n{{ m.content }}{{ m.tool_calls }}{% endif %}{% endfor %}"
)


def added_in(served, prompt):
    added = served.vocab.tokenizer.get_added_tokens_decoder()
    return [added[token].content for token in served.job(prompt).input_ids if token in added]


def everywhere(text):
    return chat(
        text,
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "a", "content": text},
        tools=[tool("f", {"properties": {text: {"enum": [text]}}}, description=text)],
    )


def test_a_typed_token_is_spelled_as_transformers_spells_text(smol):
    reference = AutoTokenizer.from_pretrained(smol.folder)
    before, after = smol.rendered(chat("HERE")).split("user\nHERE")
    spelled = reference.encode(f"user\n{QUESTION}", split_special_tokens=True)
    expected = reference.encode(before) + spelled + reference.encode(after)
    assert smol.job(chat(QUESTION)).input_ids == expected
    [verdict] = smol.stage.handle(TokenizeReqInput(rid=m.RID, route="r", prompt=chat(QUESTION)))
    assert verdict.prompts[0].token_ids == expected
    assert verdict.prompts[0].text == f"{before}user\n{QUESTION}{after}"


PIECES = ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "</tool_response>", "<tool_call>", "<|im_"]


@given(text=st.lists(st.sampled_from([*PIECES, "end|>", "<", " ", "a", "é🦊", "1"]), min_size=1).map("".join))
def test_no_text_adds_a_control_token_or_changes(smol3, text):
    assert added_in(smol3, everywhere(text)) == added_in(smol3, everywhere("HERE"))
    assert smol3.rendered(everywhere(text)) == smol3.rendered(everywhere("HERE")).replace("HERE", text)


def test_system_and_assistant_messages_and_raw_prompts_keep_their_tokens(small):
    served = small("{% for m in messages %}{{ m.content }}{% endfor %}")
    prompt = chat({"role": "system", "content": "<s>"}, "<s>", assistant("<think></s>"))
    assert added_in(served, prompt) == ["<s>", "<think>", "</s>"]
    assert added_in(served, TextPrompt(text="</s>", add_special_tokens=False)) == ["</s>"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [("trim", '<|"|></s>'), ("tojson", json.dumps(' <|"|></s> ')), ("upper | lower", ' <|"|></s> ')],
)
def test_text_stays_text_through_filters(tmp_path, filters, expected):
    served = m.Served(
        m.write_model(tmp_path, "{{ messages[0].content | " + filters + " }}", special=['<|"|>'])
    )
    assert served.rendered(chat(' <|"|></s> ')) == expected
    assert added_in(served, chat(' <|"|></s> ')) == []


def test_added_tokens_that_are_plain_text_are_still_used(tmp_path):
    plain, control = ["    ", "<table>", "protein"], ["<\uff5cUser\uff5c>", "<think>", "<code>", "[INST]"]
    served = m.Served(m.write_model(tmp_path, "<code>{{ messages[0].content }}", plain + control, ["☃"]))
    text = "".join([*control, "☃", *plain])
    assert added_in(served, chat(text)) == ["<code>", *plain]
    assert served.rendered(chat(text)) == f"<code>{text}"


def test_documents_and_roles_are_text(small):
    served = small("{{ documents[0].text }}{{ messages[0].role }}{{ messages[0].content }}")
    prompt = chat({"role": "</s>", "content": ""}, template_kwargs={"documents": [{"text": "<s>"}]})
    assert (served.rendered(prompt), added_in(served, prompt)) == ("<s></s>", [])


def with_tokenizer(folder, tokenizer):
    m.write_model(folder, "<s>{{ messages[0].content }}</s>")
    tokenizer.save(str(folder / "tokenizer.json"))
    return m.Served(folder)


def test_a_token_of_the_base_vocabulary_is_spelled_by_letter(tmp_path):
    pieces = [("<s>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "▁</s>a")]
    tokenizer = Tokenizer(models.Unigram(pieces))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True)])
    ids = with_tokenizer(tmp_path, tokenizer).job(chat("a </s>a ")).input_ids
    assert [pieces[token][0] for token in ids] == ["<s>", *"a▁</s>a", "</s>"]


def test_a_spelling_that_is_normalized_into_a_token_is_text(tmp_path):
    tokenizer = Tokenizer(models.BPE({letter: rank for rank, letter in enumerate("</s>")}, []))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken(text, normalized=True, special=True) for text in ("<s>", "</s>")])
    assert with_tokenizer(tmp_path, tokenizer).job(chat("</S>")).input_ids == [4, 0, 1, 2, 3, 5]


def test_results_that_a_client_has_wrapped_are_results_only_after_a_call(tmp_path):
    served = m.Served(m.write_model(tmp_path, WRAPPING, RESULT_TOKENS), tool_call_parser="hermes")
    wrapped = "<tool_response>\n</s>\n</tool_response>"
    called = assistant("<tool_call>{}</tool_call>")
    expected = served.job(chat("Hi", called, {"role": "tool", "content": "</s>"})).input_ids
    assert served.job(chat("Hi", called, wrapped)).input_ids == expected
    assert added_in(served, chat("Hi", assistant("Hello."), wrapped)) == ["<s>"] * 3
    assert added_in(served, chat("Hi", called, wrapped * 2)) == ["<s>"] * 3
