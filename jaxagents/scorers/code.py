"""Recognises a gold answer that is code, a query or a tool call, and scores a reply against it.

One symbol or the order of two names changes what code does, so neither a word metric nor the
scorer of maths can judge it. Nothing here runs the code.
"""

import ast
import contextlib
import functools
import json
import re
import sqlite3
import warnings
from collections.abc import Sequence

from jaxagents.scorers.final_answer import FUNCTION_NAMES, last_boxes, statements
from jaxagents.support.garbage import safe_parsing

_MAX_PARSED_CHARS = 20_000
_MIN_SQL_WORDS = 4  # "Select Committee" and "Analyze This" are valid SQL too.
_MIN_SYNTAX_SHARE = 0.15
_FENCED = re.compile(r"```[\w+#-]*\n(.*?)```", re.S)
_ELEMENT = re.compile(r"<(?!answer>)(\w+)[^<>]*>.*</\1>", re.S)
_TAG = re.compile(r"(</?\w[^<>]*>)")
_QUOTED = r"""'[^']*'|"[^"]*\""""
# Neither prose nor a formula has these: a name that is called, indexed or assigned, a quoted key,
# a command's flag or pipe, and the operators that only programs use. "Iron(III) oxide" is prose.
_SYNTAX = re.compile(
    rf"(?<![\w\\])(?!{FUNCTION_NAMES})[a-zA-Z]\w{{2,}}(?:=|[(\[](?!\w+[)\]] [a-zA-Z]))"
    r"""|[{,] ?["']\w+["']:|(?<=[a-z]{2} )(?:--?[a-zA-Z]|\| )|==|(?<= )!=|&&|::|\) ?\{"""
)

# Python warns of what it parses, such as the backslashes of LaTeX.
warnings.filterwarnings("ignore", module="<answer>")


@functools.lru_cache(maxsize=4096)
def is_code(answer: str) -> bool:
    """Returns whether a gold answer is code, a query or a tool call.

    It is if it is fenced or is one XML element, if SQLite or Python parses it as a program, or if
    a program's syntax makes up enough of it.
    """
    answer = answer.strip()
    if _FENCED.fullmatch(answer) or _ELEMENT.fullmatch(answer):
        return True
    if len(_SYNTAX.findall(answer)) > _MIN_SYNTAX_SHARE * len(answer.split()):
        return True
    return _is_sql(answer) or _is_python_program(answer)


def same_code(prediction: str, answers: Sequence[str]) -> float:
    """Returns 1 if the reply, its last fenced block or its stated answer is one of `answers`.

    Layout does not count. Nor do the order of a JSON object's keys, Python's comments, and the
    case of SQL outside quotes.
    """
    candidates = [prediction, *_FENCED.findall(prediction)[-1:], *statements(prediction)[:1]]
    candidates.append(", ".join(last_boxes(prediction)[0]))
    forms = {_normal_form(candidate) for candidate in candidates if candidate.strip()}
    return float(any(_normal_form(answer) in forms for answer in answers))


def _normal_form(code: str) -> tuple[str, ...]:
    """Returns a form that is equal for two texts only if they are the same code."""
    fenced = _FENCED.fullmatch(code.strip())
    code = (fenced[1] if fenced else code).strip()
    if code.count("`") == 2 and code[0] == code[-1] == "`":
        code = code[1:-1]
    with contextlib.suppress(ValueError, RecursionError):
        # A tool call is JSON, often between tags.
        parts = filter(None, map(str.strip, _TAG.split(code)))
        return tuple(
            part if _TAG.fullmatch(part) else json.dumps(json.loads(part), sort_keys=True)
            for part in parts
        )
    if _is_sql(code):
        tokens = re.findall(rf"{_QUOTED}|\w+|\S", code.removesuffix(";"))
        return tuple(token if token[0] in "'\"" else token.lower() for token in tokens)
    if program := _parse_python(code):
        with contextlib.suppress(ValueError, RecursionError):
            return (ast.dump(program),)
    return tuple(re.findall(rf"(?:{_QUOTED}|\S)+", code))


def _is_sql(text: str) -> bool:
    if len(text.split()) < _MIN_SQL_WORDS or len(text) > _MAX_PARSED_CHARS:
        return False
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        # Every action is denied, so the text is only parsed.
        database.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        try:
            database.execute(f"EXPLAIN {text}")
        except (sqlite3.Error, ValueError) as error:
            return str(error).startswith(("not authorized", "no such table"))
    return False


def _is_python_program(text: str) -> bool:
    # Prose may parse too: "global warming" as a statement, and "Mercury (planet)" as a call.
    if not re.search(r"[=<>+*/%(\[]| - ", text) or not (program := _parse_python(text)):
        return False
    return not all(isinstance(line, ast.Expr | ast.Assign | ast.AnnAssign) for line in program.body)


def _parse_python(text: str) -> ast.Module | None:
    try:
        with safe_parsing():
            return ast.parse(text, "<answer>") if len(text) <= _MAX_PARSED_CHARS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
