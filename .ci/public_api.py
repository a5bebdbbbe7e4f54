#!/usr/bin/env python3
"""Print the library's public API, a declaration on each line, from the pages that `cargo doc` wrote.

    .ci/public_api.py target/doc/fusegraph > docs/public-api.txt

It reads the pages because rustdoc's JSON, which other tools read, needs a nightly compiler.
"""

from __future__ import annotations

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<(h[34]) class="code-header">(.*?)</\1>', re.DOTALL)
# What other crates provide, and what follows from the declarations that are listed.
BORROWED = re.compile(r'<h2 id="deref-methods.*?(?=<h2 id=|$)|<h2 id="blanket-implementations.*', re.DOTALL)
# The compiler's own traits, and those that a type lacks and may gain.
UNSTABLE_TRAITS = re.compile(r"\b(Freeze|UnsafeUnpin|StructuralPartialEq) for | !\w+ for ")


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*class=\"tooltip\".*?</a>", "", markup)
    words = html.unescape(re.sub(r"<[^>]*>", "", re.sub("</?div", r" \g<0>", markup))).split()
    return " ".join(words).replace("( ", "(").replace(", )", ")").rstrip(",")


def declarations(page: str) -> Iterator[str]:
    page = BORROWED.sub("", page)
    yield from map(text, DECLARATION.findall(page)[:1])
    for tag, markup in HEADER.findall(page):
        line = text(markup)
        if tag == "h3" and " for " in line and not UNSTABLE_TRAITS.search(line):
            yield line
        elif tag == "h4" and line.startswith(("pub ", "type ")):
            yield f"    {line}"


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for path in sorted(Path(sys.argv[1]).glob("*.*.html")):
        print(*declarations(path.read_text()), "", sep="\n")


if __name__ == "__main__":
    main()
