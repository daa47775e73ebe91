"""Truncation, against that of the tokenizers library."""

from itertools import product

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tokenbus.stages.tokenizer.pooling import kept_positions

WORDS = [f"w{number}" for number in range(20)]
PROCESSORS = {
    "none": None,
    "byte-level": processors.ByteLevel(),
    "bert": processors.BertProcessing(("sep", 90), ("cls", 91)),
    "roberta": processors.RobertaProcessing(("sep", 90), ("cls", 91)),
    "template": processors.TemplateProcessing("$A end", "$A end $B:1 end:1", [("end", 92)]),
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(processor, side, special):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = PROCESSORS[processor]
    for first, second, limit in product(range(8), [None, *range(8)], range(6, 11)):
        text = " ".join(WORDS[:first])
        given = text if second is None else (text, " ".join(WORDS[10 : 10 + second]))
        tokenizer.no_truncation()
        [whole] = tokenizer.encode_batch_fast([given], add_special_tokens=special)
        tokenizer.enable_truncation(limit, direction=side)
        [wanted] = tokenizer.encode_batch([given], add_special_tokens=special)
        assert [whole.ids[place] for place in kept_positions(whole, limit, side)] == wanted.ids
