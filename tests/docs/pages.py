"""The README and the manual, parsed: their links, their code, and the shell commands in that."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Code(NamedTuple):
    page: str
    line: int
    language: str
    """"inline" for a span within a sentence."""
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    def arguments_of(self, *programs):
        """What follows the program up to the shell's next operator, or None if the command runs another."""
        words = self.words
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        for program in map(str.split, programs):
            if words[: len(program)] == program:
                end = next((at for at, word in enumerate(words) if word in ("|", "&", "&&", ">")), None)
                return words[len(program) : end]
        return None


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        self.anchors, self.links, self.code = set(), [], []
        tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        line = 0
        for before, token in zip([None, *tokens], tokens, strict=False):
            line = token.map[0] + 1 if token.map else line
            if token.type == "fence":
                self.code.append(Code(self.name, line, token.info, token.content))
            for child in token.children or ():
                if child.type == "code_inline":
                    self.code.append(Code(self.name, line, "inline", child.content))
                elif child.type in ("link_open", "image"):
                    self.links.append(child.attrs.get("href") or child.attrs["src"])
            if before and before.type == "heading_open":
                self._add_anchor("".join(child.content for child in token.children))

    def __str__(self):
        return self.name

    def _add_anchor(self, heading):
        """As GitHub names it."""
        anchor = first = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in self.anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        self.anchors.add(anchor)


def commands_in(block):
    """Every line of an `sh` block, and those after "$ " in a `console` one, where the rest is output."""
    prompt = {"sh": "", "console": "$ "}.get(block.language)
    for found in re.finditer(r"(?:.*[\\|]\n)*.+", block.text) if prompt is not None else ():
        if found[0].startswith(prompt) and not found[0].startswith("#"):
            line = block.line + 1 + block.text.count("\n", 0, found.start())
            yield Code(block.page, line, "sh", found[0].removeprefix(prompt).replace("\\\n", ""))


PAGES = {path: Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
README = PAGES[ROOT / "README.md"]
BLOCKS = [code for page in PAGES.values() for code in page.code if code.language != "inline"]
SPANS = [code for page in PAGES.values() for code in page.code if code.language == "inline"]
COMMANDS = [command for block in BLOCKS for command in commands_in(block)]
(DEMONSTRATION,) = (block for block in BLOCKS if block.page == README.name and "crash.py" in block.text)
