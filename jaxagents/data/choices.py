"""Which option a gold answer means. A 2 may be a text or a place, so the whole file decides."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

from jaxagents.data.options import Options
from jaxagents.data.record import Record
from jaxagents.scorers.final_answer import last_boxes, unstyled
from jaxagents.types.errors import UserError

LABEL_FIELDS = ("correct_choice", "correct_option", "choice_answer", "answer_letter")
INDEX_FIELDS = ("answer_idx", "answer_index", "correct_index", "cop")
LABEL, TEXT, FROM_0, FROM_1 = FORMS = ("label", "text", "index_from_0", "index_from_1")


class Pick(NamedTuple):
    """A row's gold, and the option that it would be in each form."""

    where: str
    field: str
    value: str
    options: Options
    meanings: dict[str, int]


def read_pick(record: Record, fields: Sequence[str], options: Options) -> Pick:
    """From the first of `fields` that can name an option."""
    picks = [_pick(record, field, options) for field in fields]
    pick = next((pick for pick in picks if pick.meanings), picks[0])
    # A second field, such as an index beside a text, tells which reading is meant.
    for other in picks:
        if other is not pick and other.field in INDEX_FIELDS:
            index = other.meanings.get(LABEL, other.meanings.get(FROM_0))
            if agreed := {form: i for form, i in pick.meanings.items() if i == index}:
                return pick._replace(meanings=agreed)
    return pick


def _pick(record: Record, field: str, options: Options) -> Pick:
    value = record.get(field)
    if isinstance(value, str) and re.fullmatch(r"""\[(['"]).*\1\]""", value):
        value = record.structure(field)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    is_plain = not isinstance(value, list | dict | bool | None)
    text = record.as_text(field, value).strip() if is_plain else str(value)
    boxed = unstyled(", ".join(last_boxes(text)[0]) or text)
    label = re.sub(r"^(?:OPTION|CHOICE) ?", "", boxed.upper()).strip("(). ")
    meanings = {LABEL: options.labels.index(label)} if label in options.labels else {}
    if field not in INDEX_FIELDS:
        for same in (str.casefold, str):
            for index, option in enumerate(options.texts):
                mark = re.match(rf"\(?{LETTERS[index]}[.):]\s*", text)
                if same(option) in (same(text), mark and same(text[mark.end() :])):
                    meanings[TEXT] = index
    # A number is no place if the options have numbers of their own, or have letters and that text.
    named = options.labels[0].isdigit() or (
        options.lettered and TEXT in meanings and isinstance(value, str)
    )
    place = re.fullmatch(r"(\d\d?)(?:\.0)?", label)
    if place and options.fields and not named:
        for form, index in ((FROM_0, int(place[1])), (FROM_1, int(place[1]) - 1)):
            if 0 <= index < len(options.texts):
                meanings[form] = index
    return Pick(record.where, field, text, options, meanings)


def likeliest_forms(picks: Iterable[Pick]) -> list[str]:
    """The forms that make sense of the most rows."""
    counts = Counter(form for pick in picks for form in pick.meanings)
    return [form for form in FORMS if counts[form] == max(counts.values(), default=1)]


def first_unsettled(picks: Iterable[Pick], forms: Sequence[str]) -> Pick | None:
    """A row whose right option depends on which of `forms` the file has."""
    only_places = list(forms) == [FROM_0, FROM_1]
    for pick in picks:
        meant = {pick.options.texts[i] for form, i in pick.meanings.items() if form in forms}
        if len(meant) > 1 or (meant and only_places):
            return pick
    return None


def unsettled_error(pick: Pick, forms: Sequence[str]) -> UserError:
    readings = " or ".join(
        f"{pick.options.texts[index][:30]!r} ({form})"
        for form, index in pick.meanings.items()
        if form in forms
    )
    return UserError(
        f"{pick.where}: field {pick.field!r} is ambiguous: {pick.value[:60]!r} may mean "
        f"{readings}, and no row settles it. State it with --field answer_form=FORM, or in a run "
        f"with data.fields.answer_form. The forms are {', '.join(FORMS)}."
    )


def right_option(pick: Pick, forms: Sequence[str]) -> str:
    """A row may give a label or a text among rows that do otherwise, but never another count."""
    for allowed in (forms, (LABEL, TEXT)):
        meant = {pick.options.texts[i] for form, i in pick.meanings.items() if form in allowed}
        if len(meant) == 1:
            return meant.pop()
    raise UserError(
        f"{pick.where}: field {pick.field!r} is {pick.value[:60]!r}, which names none of the "
        f"options in {', '.join(map(repr, pick.options.fields))}. If these are no options, say so "
        "with the field mapping choices=."
    )
