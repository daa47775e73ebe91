"""Each kind of model that pools, tiny and random, against the library that wrote it."""

import json
import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import normalize

from tests.stages.executor.pooling.tiny import Served, edit, save
from tests.support import pooling as samples
from tests.support.pooling import QUERY, assert_close
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.pooling import TextPair
from tokenbus.stages.model.pooling_config import read_pooling_config

TEXTS = [text for text in samples.TEXTS if text]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def one_by_one(model, tokenizer, read):
    with torch.no_grad():
        return torch.cat([read(model(**tokenizer(text, return_tensors="pt"))) for text in TEXTS])


def sentence_model(folder, *later, architecture="BertModel", pooling=None, **options):
    save(folder, architecture)
    stack = [modules.Transformer(str(folder)), pooling or modules.Pooling(16), *later]
    SentenceTransformer(modules=stack, device="cpu", **options).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    """It has every pooling mode and every module."""
    folder = tmp_path_factory.mktemp("stacked")
    torch.manual_seed(1)
    later = [
        modules.Dense(96, 24),
        modules.Dropout(0.5),
        modules.LayerNorm(24),
        modules.Dense(24, 12, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    return folder, sentence_model(folder, *later, pooling=modules.Pooling(16, MODES))


def test_every_pooling_mode_and_module_acts_as_in_sentence_transformers(stacked):
    folder, reference = stacked
    assert_close(Served(folder)(TEXTS), reference.encode(TEXTS))


def test_the_older_form_of_the_files_means_the_same(stacked, tmp_path):
    shutil.copytree(stacked[0], tmp_path, dirs_exist_ok=True)
    keys = (
        "lasttoken",
        "weightedmean_tokens",
        "mean_sqrt_len_tokens",
        "mean_tokens",
        "max_tokens",
        "cls_token",
    )
    old = {"word_embedding_dimension": 16} | {f"pooling_mode_{key}": True for key in keys}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(old))
    assert_close(Served(tmp_path)(TEXTS), stacked[1].encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_models_prompts_go_before_its_inputs(tmp_path, include_prompt):
    reference = sentence_model(
        tmp_path,
        pooling=modules.Pooling(16, ("cls", "mean", "weightedmean"), include_prompt=include_prompt),
        prompts={"query": "Find an answer to: ", "document": "passage: "},
        default_prompt_name="document",
    )
    served = Served(tmp_path)
    assert_close(served(TEXTS), reference.encode(TEXTS))
    assert_close(served(TEXTS, "query"), reference.encode_query(TEXTS))
    assert_close(served(TEXTS, activation=True), reference.encode(TEXTS, normalize_embeddings=True))


def test_a_decoder_with_its_own_files_is_detected_and_lower_cased_and_cut_as_they_say(tmp_path):
    pooling = modules.Pooling(16, "lasttoken")
    sentence_model(tmp_path, modules.Normalize(), architecture="Qwen3Model", pooling=pooling, truncate_dim=12)
    edit(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"], matryoshka_dimensions=[4, 8])
    served = Served(tmp_path)
    assert_close(served(TEXTS), SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS))
    assert served(TEXTS, dimensions=8).shape == (len(TEXTS), 8)
    assert "one of 4, 8" in served(TEXTS, dimensions=6).message


@pytest.mark.parametrize("flags", [{"runner": "pooling"}, {"convert": "embed"}])
def test_a_causal_model_embeds_by_its_last_token_when_asked(tmp_path, flags):
    model, tokenizer = save(tmp_path, "LlamaForCausalLM")
    assert read_pooling_config(Settings(), tmp_path) is None
    last = one_by_one(model.model, tokenizer, lambda out: out.last_hidden_state[:, -1])
    served = Served(tmp_path, **flags)
    assert_close(served(TEXTS), normalize(last))
    assert_close(served(TEXTS, activation=False), last)


@pytest.mark.parametrize("architecture", ["RobertaForMaskedLM", "MPNetModel"])
def test_a_bare_encoder_embeds_by_its_mean_up_to_its_last_position(tmp_path, architecture):
    model, tokenizer = save(tmp_path, architecture, max_position_embeddings=200, pad_token_id=1)
    tokenizer.model_input_names = ["input_ids"]
    means = one_by_one(model.base_model, tokenizer, lambda out: out.last_hidden_state.mean(1))
    served = Served(tmp_path)
    assert_close(served(TEXTS), normalize(means))
    assert served.card.max_model_len == 198
    assert served([[7] * 198]).shape == (1, 16)


@pytest.mark.parametrize(
    ("config", "activate"),
    [
        ({"num_labels": 3}, lambda logits: logits.softmax(-1)),
        ({"num_labels": 3, "problem_type": "multi_label_classification", "pad_token_id": 2}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, lambda logits: logits),
    ],
)
def test_a_decoder_classifies_with_its_head_and_its_activation(tmp_path, config, activate):
    model, tokenizer = save(tmp_path, "Qwen3ForSequenceClassification", **config)
    logits = one_by_one(model, tokenizer, lambda out: out.logits)
    served = Served(tmp_path)
    assert_close(served(TEXTS, activation=False), logits)
    assert_close(served(TEXTS), activate(logits))


@pytest.mark.parametrize("activation", [None, torch.nn.Tanh()])
def test_a_cross_encoder_keeps_the_activation_that_it_was_saved_with(tmp_path, activation):
    save(tmp_path, "BertForSequenceClassification", num_labels=1)
    reference = CrossEncoder(str(tmp_path), device="cpu", activation_fn=activation)
    reference.save(str(tmp_path), create_model_card=False)
    scores = Served(tmp_path)([TextPair(query=QUERY, document=text) for text in TEXTS])
    assert_close(scores[:, 0], reference.predict([(QUERY, text) for text in TEXTS]))


def test_dummy_weights_need_no_files_and_are_the_same_each_time(stacked, tmp_path):
    shutil.copytree(stacked[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    first, second = (Served(tmp_path, load_format="dummy")(TEXTS) for _ in range(2))
    assert_close(first, second)
    assert abs(first[0] - first[1]).max() > 0.01


def with_module(kind):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*listed, {"path": "9_More", "type": kind}]))

    return change


def with_fields(name, **fields):
    return lambda folder: edit(folder / name, **fields)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_module("sentence_transformers.models.LSTM"), "the module sentence_transformers.models.LSTM"),
        (with_module("custom_st.Normalize"), "the module custom_st.Normalize"),
        (with_module("sentence_transformers.models.Pooling"), "in that order"),
        (with_fields("1_Pooling/config.json", pooling_mode="median"), "the pooling mode median"),
        (with_fields("2_Dense/config.json", activation_function="os.system"), "the activation os.system"),
        (with_fields("config.json", architectures=["OwnModel"], auto_map={}), "own code, which never runs"),
        (with_fields("config.json", num_hidden_layers=3), "lacks encoder.layer.2"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "2_Dense has no model.safetensors"),
        (lambda folder: (folder / "modules.json").write_text("{"), "Cannot read .*modules.json"),
    ],
)
def test_what_is_not_understood_is_refused_at_start_up_by_name(stacked, tmp_path, change, words):
    shutil.copytree(stacked[0], tmp_path, dirs_exist_ok=True)
    change(tmp_path)
    with pytest.raises(StartupError, match=words):
        Served(tmp_path)
