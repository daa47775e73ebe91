"""Documents and files in a conversation, as the text that the model is shown. It is alike in every API."""

from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

DOCUMENT_END = "</document>"


def document_start(**about: str | None) -> str:
    """The opening tag, and a line for each thing that is known of the document, such as its title."""
    return "\n".join(["<document>", *(f"{name}: {value}" for name, value in about.items() if value)])


def file_text(data: str | None) -> str | None:
    """The text of a file in base64, bare or in a data URL. None if the file is anything but text.

    The bytes decide, since clients give source code and tables all kinds of media types.
    """
    if data is None:
        return None
    try:
        content = b64decode("".join(data.rpartition(";base64,")[2].split()), validate=True)
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except ValueError:
        return None
    return None if text.startswith("%PDF-") or "\0" in text else text


def file_document(data: str | None, filename: str | None) -> str | None:
    text = file_text(data)
    return None if text is None else "\n".join([document_start(title=filename), text, DOCUMENT_END])


def unreadable(kind: str) -> str:
    """Stands for what a model cannot take in a tool's result. A refusal would recur on every later turn."""
    return f"[The tool returned content of type {kind}, which this model cannot read.]"
