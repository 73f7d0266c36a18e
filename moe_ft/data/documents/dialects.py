"""Rewrites the additions of Obsidian, MkDocs, Docusaurus and GitHub as plain Markdown, and drops what they hide."""

import re
from collections.abc import Callable

_CODE = r"```.*?```|~~~.*?~~~|`[^`\n]+`"
_HTML_ROW, _HTML_CELL = re.compile(r"(?is)<tr\b.*?</tr>"), re.compile(r"(?is)<t([dh])\b[^>]*>(.*?)</t[dh]>")
Replacement = Callable[[re.Match[str]], str]


def _label(found: re.Match[str]) -> str:
    words = found["title"] or found.groupdict().get("kind") or ""
    return words and f"\n{words.strip().rstrip(':')}{'' if words.strip().endswith('?') else ':'}\n\n"


def _indented_under_a_label(found: re.Match[str]) -> str:
    """As a list item, its content is not taken for code."""
    return f"\n{found['indent']}- {_label(found).strip()}\n"


def _table(found: re.Match[str]) -> str:
    rows = [_HTML_CELL.findall(row) for row in _HTML_ROW.findall(found[0])]
    if not any(rows):
        return found[0]
    texts = [[" ".join(text.split()).replace("|", r"\|") for _, text in row] for row in rows]
    header = texts.pop(0) if all(kind in "hH" for kind, _ in rows[0]) else [""] * len(rows[0])
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["-"] * len(header), *texts))
    return f"\n\n{re.sub(r'<[^<>]*>', ' ', _HTML_ROW.sub('', found[0])).strip()}\n\n{lines}\n\n"


_UNSEEN = (
    r"<!--.*?-->",
    r"\{/\*.*?\*/\}",  # a comment in MDX
    r"(?<!\S)%%(?:\s.*?\s|[^\n]+?)%%",  # and in Obsidian
    r"<(?P<tag>del|s|strike|script|style)\b[^<>]*>.*?</(?P=tag)> ?",
    r"^import [^\n]+ from ['\"][^\n]+$",
    r"^--8<--[^\n]*$|!\[\[[^\]\n]+\]\]",  # another file, embedded
    r" \^[a-z\d]{6}$| \{:? ?#[\w-]+ ?\}$",  # the id of a block or a heading
    r"^[ \t]*:::+[ \t]*$|</?(?:Tabs|details)\b[^<>]*>|</TabItem>",
)
_WIKI_LINK = r"(?<!\w)\[\[(?:[^\]|\n]+\|)?(?P<words>[^\s\]][^\[\]\n]*)\]\]"
_HIGHLIGHT = r"(?<![\w=])==(?P<words>[^\s=](?:[^=\n]*[^\s=])?)==(?![\w=])"
_CALLOUT = r"\[!(?P<kind>[A-Za-z]+)\][+-]?(?: +(?P<title>[^\n]+))?$"
_DOCUSAURUS_BOX = r"^[ \t]*:::+(?P<kind>[a-z]+)(?:[ \[](?P<title>[^\n\]]+)\]?)?$"
_DOCUSAURUS_TAB = r"<TabItem\b(?:[^<>]*?\blabel|[^<>]*?\bvalue)=[\"'](?P<title>[^\"']+)[\"'][^<>]*>"
_MKDOCS_BOX_OR_TAB = r'^(?P<indent> *)(?:(?:!!!|\?\?\?\+?) (?P<kind>\w+)|===(?= "))(?: "(?P<title>[^\n]*)")? *$'
_RULES: dict[str, Replacement] = {
    "|".join(_UNSEEN): lambda _: "",
    _WIKI_LINK: lambda found: found["words"],
    _HIGHLIGHT: lambda found: found["words"],
    _CALLOUT: lambda found: _label(found).strip(),
    _DOCUSAURUS_BOX: _label,
    _DOCUSAURUS_TAB: _label,
    _MKDOCS_BOX_OR_TAB: _indented_under_a_label,
    r"<summary>(?P<title>.*?)</summary>": _label,
    r"<table\b.*?</table>": _table,
    r"<sup>(?P<words>[^<]*)</sup>": lambda found: f"^{found['words']}",
}


def plain_markdown(text: str) -> str:
    for pattern, replacement in _RULES.items():
        text = _outside_code(pattern, replacement, text)
    return text


def _outside_code(pattern: str, replacement: Replacement, text: str) -> str:
    return re.sub(f"(?ms)(?P<code>{_CODE})|{pattern}", lambda found: found["code"] or replacement(found), text)
