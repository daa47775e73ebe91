"""Bytes that a release may have stored mean what they meant, and are written as they were."""

import importlib
import pkgutil
from base64 import b64decode

import msgspec
import pytest

from tests.fixtures import formats
from tests.fixtures.formats import losses, meaning, read, unpacked
from tokenbus import schemas
from tokenbus.schemas.base import Message

EXAMPLES = formats.examples()


@pytest.mark.parametrize("name", sorted({example["format"] for example in EXAMPLES}))
def test_each_example_is_read_and_written_as_before(name):
    for example in (example for example in EXAMPLES if example["format"] == name):
        value = read(example)
        assert losses(example["means"], meaning(value)) == []
        assert losses(unpacked(b64decode(example["bytes"])), unpacked(msgspec.msgpack.encode(value))) == []
        assert formats.subject_of(value) == example["subject"]


def test_every_field_has_examples():
    missing = sorted(f"{kind.__name__}.{field}: {case}" for kind, field, case in formats.unpinned(EXAMPLES))
    assert missing == [], "These will be promised for ever. Run: python -m tests.fixtures.make"


def test_every_message_is_among_the_formats():
    modules = (
        importlib.import_module(one.name)
        for one in pkgutil.iter_modules(schemas.__path__, "tokenbus.schemas.")
    )
    classes = {one for module in modules for one in vars(module).values() if isinstance(one, type)}
    messages = {one for one in classes if issubclass(one, Message) and not one.__subclasses__()}
    assert messages == set(formats.MESSAGES.values())
    assert {example["format"] for example in EXAMPLES} == set(formats.FORMATS)
