"""From files to a job's ids and tiles."""

import struct
import zlib

import msgspec
import numpy as np
import pytest
from PIL import Image
from PIL import ImageFile as PillowFile

from tests.stages.tokenizer.models import PLAIN, Served, hub_folder
from tests.support.images import (
    PLACEHOLDER,
    SMOLVLM,
    TILE,
    TILE_TOKENS,
    Reference,
    chat_of,
    file_of,
    picture,
    png_that_claims,
    save_tiny,
)
from tokenbus.cli.settings_parser import parse_settings
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.requests import TextPrompt, TokenPrompt
from tokenbus.stages.multimodal.processor import as_shown, open_image

RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(save_tiny(tmp_path_factory.mktemp("idefics3")))


@pytest.fixture(scope="module")
def served(reference):
    return Served(reference.folder)


def refusal_of(served, *prompts):
    return served.refusal(*prompts).message


def check_equal(served, reference, content, ours=None, **theirs):
    job = served.job(chat_of(*content, **ours or {}))
    wanted = reference.inputs(*content, do_rescale=False, do_normalize=False, **theirs)
    assert job.input_ids == wanted.input_ids[0].tolist()
    pixels = wanted.pixel_values[0].permute(0, 2, 3, 1).numpy().astype(np.uint8)
    assert [tile.pixels for tile in job.tiles] == [tile.tobytes() for tile in pixels]
    places = [at for at, token in enumerate(job.input_ids) if token == reference.processor.image_token_id]
    assert [at for tile in job.tiles for at in range(tile.start, tile.end)] == places


@pytest.mark.parametrize(
    "size", [(1, 1), (90, 70), (70, 141), (TILE, TILE), (1001, 499), (3, 2000), (769, 768)]
)
def test_ids_and_pixels_are_those_of_transformers(served, reference, size):
    check_equal(served, reference, ["Compare", picture(0, size), "with", picture(1), picture(0, size)])


def test_so_are_smolvlms():
    folder = hub_folder(SMOLVLM)
    check_equal(Served(folder), Reference(folder), [picture(0, (640, 427)), "What is this?"])


@pytest.mark.parametrize("edge", [100, TILE, 501])
def test_the_processor_can_be_given_another_size(reference, edge):
    served = Served(reference.folder, mm_processor_kwargs={"size": {"longest_edge": edge}})
    check_equal(served, reference, [picture(0, (200, 333))], size={"longest_edge": edge})


def test_low_detail_is_one_tile(served, reference):
    check_equal(served, reference, [picture(0), "Hi"], {"low_detail": True}, do_image_splitting=False)


@pytest.mark.parametrize("template", [None, PLAIN])
def test_a_typed_placeholder_takes_no_image(reference, template):
    served = Served(reference.folder, chat_template=template)
    job = served.job(chat_of("<image>a", picture(0), "b<image>", low_detail=True))
    [tile] = job.tiles
    decode = served.vocab.tokenizer.decode
    assert decode(job.input_ids[: tile.start], False).endswith(
        "<image>a<fake_token_around_image><global-img>"
    )
    assert decode(job.input_ids[tile.end :], False).startswith("<fake_token_around_image>b<image>")
    assert job.input_ids.count(PLACEHOLDER) == TILE_TOKENS


def test_the_turn_that_may_think_begins_after_the_images(served):
    job = served.job(chat_of("<think>", picture(0)))
    assert served.vocab.tokenizer.decode(job.input_ids[job.thinking.scan_from :]) == "assistant:"


def test_a_continued_answer_begins_after_the_images(served):
    chat = chat_of("<image>", picture(0))
    messages = [*chat.messages, {"role": "assistant", "content": "A fig"}]
    job = served.job(msgspec.structs.replace(chat, messages=messages, continue_final_message=True))
    assert served.text(job.input_ids[job.thinking.answer_from :]) == "A fig"


def test_a_raw_prompt_has_a_placeholder_for_each_image(served):
    images = [ImageFile(param="image_data", data=file_of(picture(0)))]
    from_text = served.job(TextPrompt(text="a<image>b", images=images))
    ids = served.vocab.tokenizer.encode("a<image>b").ids
    from_ids = served.job(TokenPrompt(token_ids=ids, images=images))
    assert (from_text.input_ids, from_text.tiles) == (from_ids.input_ids, from_ids.tiles)
    assert len(from_text.tiles) == 5
    assert "It has 0, for 1" in refusal_of(served, TextPrompt(text="a", images=images))
    assert "It has 2, for 1" in refusal_of(served, TextPrompt(text="<image><image>", images=images))


def test_a_template_that_drops_an_image_is_an_error(reference):
    served = Served(reference.folder, chat_template="{{ messages[0].role }}")
    assert "It shows 0, for 1" in refusal_of(served, chat_of(picture(0)))


def shown(data):
    return as_shown(open_image(data, 10**6), 10**6)


def test_a_photo_is_turned_upright():
    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    assert shown(file_of(upright.rotate(90, expand=True), exif=exif)).tobytes() == upright.tobytes()
    assert shown(file_of(upright, "JPEG", exif=b"Exif\0\0nonsense")).size == upright.size


def flat(mode, colour):
    return Image.new(mode, (4, 4), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(flat("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(flat("RGBA", (*RED, 51))), (255, 204, 204)),
        (file_of(flat("LA", (0, 0))), WHITE),
        (file_of(flat("RGB", RED), transparency=RED), WHITE),
        (file_of(palette()), RED),
        (file_of(palette(), transparency=1), WHITE),
        (file_of(flat("L", 77), "BMP"), (77, 77, 77)),
        (file_of(flat("1", 1)), WHITE),
        (file_of(flat("I;16", 0x4000)), (64, 64, 64)),
        (file_of(flat("I;16", 0x4000), transparency=0x4000), WHITE),
        (file_of(flat("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), RED),
        *(
            (
                file_of(flat("RGB", RED), kind, save_all=True, append_images=[flat("RGB", 0)], lossless=True),
                RED,
            )
            for kind in ("GIF", "WEBP", "PNG")
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_it_sees_what_a_viewer_shows(data, colour):
    assert shown(data).getcolors() == [(16, colour)]


@pytest.mark.parametrize(
    ("kind", "content", "flipped"),
    [(b"iCCP", bytes(2**21), 0), (b"zTXt", bytes(2**21), 0), (b"zTXt", b"a wrong checksum", 1)],
    ids=["a large profile", "a large text", "a damaged text"],
)
def test_a_pngs_metadata_is_not_read(kind, content, flipped):
    plain, body = file_of(picture(0)), kind + b"name\0\0" + zlib.compress(content)
    chunk = struct.pack(">I", len(body) - len(kind)) + body + struct.pack(">I", zlib.crc32(body) ^ flipped)
    at = plain.index(b"IDAT") - 4
    assert shown(plain[:at] + chunk + plain[at:]).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize("size", [(9000, 9000), (12000, 12000), (10**5, 10**5), (1, 10**7)])
def test_a_pixel_bomb_is_refused_before_it_is_decoded(served, monkeypatch, size):
    prompt = chat_of(png_that_claims(*size))
    monkeypatch.setattr(PillowFile.ImageFile, "load", None)
    assert "--max-image-pixels" in refusal_of(served, prompt)


def test_a_small_file_that_would_take_long_to_decode_is_refused(served):
    photo = file_of(picture(0), "JPEG", progressive=True)
    scan = photo[photo.rindex(b"\xff\xda") : -2]
    assert shown(photo + scan * 100).tobytes() == shown(photo).tobytes()
    assert "over 64 scans" in refusal_of(served, chat_of(photo[:-2] + scan * 100 + photo[-2:]))
    assert "segments" in refusal_of(served, chat_of(photo[:2] + b"\xff\xfe\0\2" * 3000 + photo[2:]))
    bitmap = file_of(palette(), "BMP")
    assert "run-length" in refusal_of(served, chat_of(bitmap[:30] + b"\1" + bitmap[31:]))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_short_is_refused(served, kind):
    data = file_of(picture(0), kind)
    for length in (0, 5, 20, len(data) // 2):
        assert "Image 2, in `messages`, is damaged" in refusal_of(served, chat_of(data, data[:length]))


def test_other_formats_are_not_opened(served):
    assert "not a PNG, JPEG" in refusal_of(served, chat_of(file_of(picture(0), "TIFF")))


def test_a_request_has_bounds_of_its_own(served, reference):
    small = Served(reference.folder, max_image_pixels=90 * 70, max_model_len=150)
    assert "over 25,200 pixels" in refusal_of(small, *(chat_of(picture(seed)) for seed in range(5)))
    assert "maximum context length is 150" in refusal_of(small, chat_of(picture(0), picture(1), b"unread"))
    assert "over 256 MiB" in refusal_of(served, *[chat_of(picture(0))] * 122)


@pytest.mark.parametrize("text", ['{"image": 3, "video": 0}', '{"image": {"count": 3}}', "image=3,audio=1"])
def test_the_limit_is_spelt_as_in_vllm(text):
    assert parse_settings({"limit_mm_per_prompt": text}).max_images == 3


def test_flags_that_cannot_be_honoured_are_refused(reference):
    for text in ("3", '{"image": -1}', "imgae=1", "{"):
        with pytest.raises(StartupError, match="--limit-mm-per-prompt"):
            parse_settings({"limit_mm_per_prompt": text})
    for text in ("*", "https://cdn.example", "cdn.example:80"):
        with pytest.raises(StartupError, match="--allowed-media-domains"):
            parse_settings({"allowed_media_domains": text})
    for text in ('{"num_crops": 4}', '{"size": 4}', '{"size": {"longest_edge": 100000}}', "[]"):
        with pytest.raises(StartupError, match="--mm-processor-kwargs"):
            options = parse_settings({"mm_processor_kwargs": text}).mm_processor_kwargs
            Served(reference.folder, mm_processor_kwargs=options)
