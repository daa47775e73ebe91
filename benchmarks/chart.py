"""Draws docs/performance.svg from the throughput table of docs/performance.md. Run it after editing that."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (Qwen[^|]+) \| (\w+) \|" + r" ?([\d,]*) \|" * 4 + r" ([\d,]+) \|$", re.M)
"""Only rows with a roofline."""
SERIES = {"tokenbus": "#1f6feb", "vLLM": "#57606a", "SGLang": "#8c959f", "vLLM, batch-invariant": "#d0d7de"}
LEFT, FULL, TOP, BAR, GAP = 210, 480, 56, 13, 10


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def draw(rows):
    bars = sum(bool(figure) for row in rows for figure in row[2:-1])
    height, right, y = TOP + BAR * bars + GAP * len(rows), LEFT + FULL, TOP
    style = 'font-family="sans-serif" font-size="12"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" {style}>'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(LEFT, 18, "Tokens a second on one H100, drawn as a share of the roofline")
    for index, (name, colour) in enumerate(SERIES.items()):
        yield box(LEFT + 90 * index, 29, 12, colour) + text(LEFT + 90 * index + 17, 39, name)
    yield f'<path d="M{right} {TOP - 8}V{height - 6}" stroke="#cf222e" stroke-dasharray="4"/>'
    yield text(right, 39, "roofline", "middle")
    for shape, workload, *figures, roofline in rows:
        yield text(LEFT - 8, y + 10, f"{shape}, {workload}", "end") + text(right + 6, y + 10, roofline)
        for figure, colour in zip(figures, SERIES.values(), strict=True):
            if figure:
                width = FULL * int(figure.replace(",", "")) / int(roofline.replace(",", ""))
                yield box(LEFT, y, width, colour) + text(LEFT + width + 4, y + 10, figure)
                y += BAR
        y += GAP
    yield "</svg>\n"


if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text().replace("**", ""))
    assert rows, "docs/performance.md has no throughput table"
    (DOCS / "performance.svg").write_text("\n".join(draw(rows)))
