"""A model's folder is read as transformers reads it, or refused in a line that names the file."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from tests.stages.tokenizer import models as m
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.requests import TextPrompt
from tokenbus.stages.model.fingerprint import describe_model

TURNS = "{% for m in messages %}{{ bos_token }}<|turn|>{{ m.content }}<|end|>{% endfor %}"
TEXT = "<|turn|>a b <|end|>e\u0301<note>"


def token(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": False, **flags}


def edit(folder, files):
    for name, changes in files.items():
        path = folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder


def write_model(folder):
    m.write_model(folder, TURNS)
    return edit(folder, {"tokenizer_config.json": {"bos_token": "<s>"}})


def check_ids(folder):
    served, reference = m.Served(folder), AutoTokenizer.from_pretrained(folder)
    assert served.job(TextPrompt(text=TEXT)).input_ids == reference.encode(TEXT)
    chat = m.chat("a b")
    assert served.job(chat).input_ids == reference.apply_chat_template(chat.messages)["input_ids"]
    return served, reference


LISTED = {"259": token("<|end|>", lstrip=True), "258": token("<|turn|>"), "260": token("<note>", False)}
FOLDERS = {
    "added_tokens_decoder": {"tokenizer_config.json": {"added_tokens_decoder": LISTED}},
    "additional": {"tokenizer_config.json": {"additional_special_tokens": ["<|turn|>", "<|end|>"]}},
    "named": {"tokenizer_config.json": {"pad_token": "<|turn|>", "eos_token": "<|end|>"}},
    "named extras": {"tokenizer_config.json": {"extra_special_tokens": {"turn_token": "<|turn|>"}}},
    "special_tokens_map": {
        "special_tokens_map.json": {"bos_token": "<|end|>", "additional_special_tokens": ["<|turn|>"]}
    },
    "added_tokens": {
        "added_tokens.json": {"<note>": 259, "<|end|>": 258},
        "special_tokens_map.json": {"eos_token": "<|end|>"},
    },
}


@pytest.mark.parametrize("name", FOLDERS)
def test_tokens_that_only_other_files_list_are_known_to_every_stage(tmp_path, name):
    served, reference = check_ids(edit(write_model(tmp_path), FOLDERS[name]))
    added = reference.added_tokens_decoder
    assert len(added) > 2
    assert [served.vocab.pieces[one].decode() for one in added] == [str(one) for one in added.values()]
    assert served.vocab.special_ids == {one for one in added if added[one].special}


def test_listed_tokens_are_a_new_entry_of_the_fingerprint(tmp_path):
    plain, listed = (m.Served(write_model(tmp_path / "a")), write_model(tmp_path / "b"))
    listed = m.Served(edit(listed, FOLDERS["added_tokens_decoder"]))
    before, after = (describe_model(one.folder, one.vocab, one.card) for one in (plain, listed))
    assert after.pop("added tokens")
    assert after == before


@pytest.mark.parametrize(
    "config", [{"add_bos_token": False, "add_eos_token": True}, {"tokenizer_class": "Qwen2Tokenizer"}]
)
def test_the_tokenizer_s_options_count_as_in_transformers(tmp_path, config):
    check_ids(edit(write_model(tmp_path), {"tokenizer_config.json": config}))


def test_a_tokenizer_class_outweighs_tokenizer_json(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", *sorted(set(TEXT) - {" "})]
    tokenizer = Tokenizer(models.BPE({piece: rank for rank, piece in enumerate(pieces)}, []))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(write_model(tmp_path) / "tokenizer.json"))
    served, _ = check_ids(edit(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}))
    assert served.job(TextPrompt(text="<s>a")).input_ids != tokenizer.encode("<s>a").ids


@pytest.mark.parametrize(
    "config", [{"tokenizer_class": "GemmaTokenizer"}, {"auto_map": {"AutoTokenizer": ["own.Own", None]}}]
)
def test_a_class_that_cannot_serve_leaves_tokenizer_json(tmp_path, config):
    served = m.Served(edit(write_model(tmp_path), {"tokenizer_config.json": config}))
    assert served.rendered(TextPrompt(text="a b")) == "<s>a b"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_change_nothing(tmp_path, encoding):
    qwen = {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}}  # It composes accents.
    plain, marked = (edit(write_model(tmp_path / name), qwen) for name in "ab")
    (marked / "chat_template.jinja").write_text(TURNS)
    for path in marked.iterdir():
        path.write_text(path.read_text("utf-8"), encoding)
    assert m.Served(marked).job(m.chat(TEXT)) == m.Served(plain).job(m.chat(TEXT))


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        m.Served(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("damage", ["empty", "Latin-1", "a folder", "a dead link"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, damage):
    path = write_model(tmp_path) / name
    path.unlink(missing_ok=True)
    if damage == "empty":
        path.touch()
    elif damage == "Latin-1":
        path.write_text('{"é": 1}', "latin-1")
    elif damage == "a folder":
        path.mkdir()
    else:
        path.symlink_to("nowhere")
    assert str(path) in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("config.json", "vocab_size", "many"),
        ("config.json", "max_position_embeddings", "1024"),
        ("config.json", "text_config", []),
        ("config.json", "rope_scaling", "yarn"),
        ("config.json", "architectures", "LlamaForCausalLM"),
        ("generation_config.json", "eos_token_id", "</s>"),
        ("tokenizer_config.json", "chat_template", [{"template": "a"}]),
        ("tokenizer_config.json", "added_tokens_decoder", {"x": token("<a>")}),
        ("special_tokens_map.json", "additional_special_tokens", [1]),
    ],
)
def test_a_field_of_the_wrong_type_is_named(tmp_path, name, field, value):
    problem = refusal(edit(write_model(tmp_path), {name: {field: value}}))
    assert str(tmp_path / name) in problem
    assert field in problem
