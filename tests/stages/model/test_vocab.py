import json

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.stages.decoding.harness import encode, sentencepiece, smollm
from tokenbus.infra.errors import StartupError
from tokenbus.stages.model.vocab import Vocab


def test_every_byte_level_piece_decodes_as_its_token_does():
    vocab = smollm()
    decoded = vocab.tokenizer.decode_batch([[token] for token in range(49152)], skip_special_tokens=False)
    assert [piece.decode(errors="replace") for piece in vocab.pieces] == decoded
    assert vocab.special_ids == frozenset(range(17))


@pytest.mark.parametrize(("load", "prefix"), [(smollm, ""), (sentencepiece, " ")])
def test_pieces_join_to_the_bytes_of_the_text(load, prefix):
    vocab, text = load(), "ab  é🦊한鱻\n\xad"
    assert b"".join(vocab.pieces[token] for token in encode(text, vocab)) == (prefix + text).encode()
    assert vocab.strips_space == bool(prefix)


def test_added_tokens_keep_their_text_and_the_rest_of_the_logits_are_empty(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "Ġ": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<café>"])
    tokenizer.add_special_tokens(["<end▁of▁text>"])
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 6}))
    vocab = Vocab.load(tmp_path)
    assert vocab.pieces == [b"a", b" ", "<café>".encode(), "<end▁of▁text>".encode(), b"", b""]
    assert vocab.special_ids == {3}
    assert encode("aaa", vocab) == [0, 0, 0]


def test_a_broken_tokenizer_is_a_startup_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"Cannot read .*tokenizer\.json"):
        Vocab.load(tmp_path)
