"""Finds the code in a reply that is written in Markdown."""

import re
import textwrap

_BLOCK = re.compile(
    r"(?<!`)```[^`\n]++```"  # Inline code, whose second fence opens nothing.
    r"|(?P<indent>^[ \t]++)?(?<![`~])(?P<fence>`{3,}+|~{3,}+(?=[a-z]))[ \t]*+"
    r"(?P<tag>[\w+#-]*+)[^`\n]*+\n"
    r"(?P<code>.*?)(?:^[ \t]*+(?P=fence)|(?P=fence)[ \t\r]*+$|\Z)",
    re.S | re.M,
)
_TAGS = {"python": ("python", "python3", "py", "py3"), "json": ("json", "jsonc", "json5")}


def unfenced(text: str, language: str = "python") -> str:
    """Returns the code in a reply's first block of that language.

    Failing that, it takes the first block with no language, then any block, then the whole text.
    """
    blocks = [block for block in _BLOCK.finditer(text) if block["fence"]]
    if not blocks:
        return text
    best = min(blocks, key=lambda b: (b["tag"].lower() not in _TAGS[language], bool(b["tag"])))
    return textwrap.dedent(best["code"]) if best["indent"] else best["code"]
