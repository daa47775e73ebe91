"""Finds the tokenizer that a request was served with. Any other would make a healthy stage look faulty."""

from pathlib import Path

from tokenbus.cli.debug.escape import escaped
from tokenbus.infra.diagnostics.history import History
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.model.checkpoint import cached, fetch
from tokenbus.stages.model.fingerprint import describe_vocab
from tokenbus.stages.model.vocab import Vocab


def card_of(history: History) -> ModelCard:
    if history.prompts is None or history.prompts.card is None:
        raise StartupError("The prompts log has discarded this request, and with it the model's description.")
    return history.prompts.card


def model_of(history: History, given: str | None) -> tuple[Vocab, ModelCard]:
    """`given` is a folder or a hub name, in place of the server's own. Raises StartupError."""
    card = card_of(history)
    if card.tool_format is not None and card.tool_format not in FORMATS:
        raise StartupError(
            f"This tokenbus has no tool call format '{escaped(card.tool_format)}'. Upgrade it."
        )
    source, wanted = given or card.source, history.identity.get("tokenizer")
    advice = f"Give --tokenizer the folder or hub name of {escaped(card.name)}, as it was served."
    try:
        vocab = Vocab.load(_folder(source))
    except (StartupError, OSError, ValueError) as error:
        problem = escaped(str(error).partition(". ")[0].rstrip("."))
        raise StartupError(f"Replay needs the model's tokenizer. {problem}. {advice}") from None
    if wanted not in (None, found := describe_vocab(vocab)):
        problem = f"The tokenizer of {source} ({found}) is not the one that served this request ({wanted})."
        raise StartupError(f"{escaped(problem)} {advice}")
    return vocab, card


def _folder(source: str) -> Path:
    """The hub's cache comes first, as the server was given what is there, whatever is newest now."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    settings = Settings(model=source)
    return cached(settings) or fetch(settings, weights=False)
