"""Tells which option a gold answer means. A 2 may be a text or an index, so the file decides."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

from jaxagents.data.formats.record import Record
from jaxagents.data.tasks.options import Options
from jaxagents.scorers.final_answer import last_boxes, unstyled
from jaxagents.types.errors import UserError

INDEX_FIELDS = ("answer_idx", "answer_index", "correct_index", "cop")
LABEL, TEXT, FROM_0, FROM_1 = FORMS = ("label", "text", "index_from_0", "index_from_1")


class Pick(NamedTuple):
    """A Pick is the gold of a multiple-choice row, before the file's form of gold is known."""

    where: str
    field: str
    value: str
    options: Options
    meanings: dict[str, str]
    """This holds the text of the option that the gold names, in each form that makes sense."""

    def meant(self, forms: Sequence[str]) -> set[str]:
        """Returns the options that the gold names in any of `forms`."""
        return {option for form, option in self.meanings.items() if form in forms}


def read_pick(record: Record, fields: Sequence[str], options: Options) -> Pick:
    """Returns the gold in the first of `fields` that can name an option."""
    picks = [_pick(record, field, options) for field in fields]
    pick = next((pick for pick in picks if pick.meanings), picks[0])
    # A second field, such as an index beside a text, tells which reading is meant.
    for other in picks:
        if other is not pick and other.field in INDEX_FIELDS:
            indexed = other.meanings.get(LABEL, other.meanings.get(FROM_0))
            if agreed := {form: text for form, text in pick.meanings.items() if text == indexed}:
                return pick._replace(meanings=agreed)
    return pick


def answer_forms(picks: Sequence[Pick], stated: str) -> list[str]:
    """Returns the `stated` form, or else the forms that make sense of the most rows.

    It raises a `UserError` if some row's right option depends on which of them the file has.
    """
    counts = Counter(form for pick in picks for form in pick.meanings)
    likeliest = [form for form in FORMS if counts[form] == max(counts.values(), default=1)]
    forms = [stated] if stated else likeliest
    for pick in picks:
        meant = pick.meant(forms)
        if len(meant) > 1 or (meant and forms == [FROM_0, FROM_1]):
            readings = [f"{pick.meanings[f][:30]!r} ({f})" for f in forms if f in pick.meanings]
            raise UserError(
                f"{pick.where}: field {pick.field!r} is ambiguous: {pick.value[:60]!r} may mean "
                f"{' or '.join(readings)}, and no row settles it. State it with --field "
                "answer_form=FORM, or in a run with data.fields.answer_form. The forms are "
                f"{', '.join(FORMS)}."
            )
    return forms


def right_option(pick: Pick, forms: Sequence[str]) -> str:
    """Returns the text of the right option, in a file whose gold has `forms`.

    A row may give a label or a text among rows that do otherwise, but never count in another way.
    """
    for allowed in (forms, (LABEL, TEXT)):
        if len(meant := pick.meant(allowed)) == 1:
            return meant.pop()
    raise UserError(
        f"{pick.where}: field {pick.field!r} is {pick.value[:60]!r}, which names none of the "
        f"options in {', '.join(map(repr, pick.options.fields))}. If these are no options, say so "
        "with the field mapping choices=."
    )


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
    meanings = {}
    if label in options.labels:
        meanings[LABEL] = options.texts[options.labels.index(label)]
    if field not in INDEX_FIELDS:
        for with_case in (str.casefold, str):  # A match in the same case wins.
            for letter, option in zip(LETTERS, options.texts, strict=False):
                unlettered = re.sub(rf"^\(?{letter}[.):]\s*", "", text)
                if with_case(option) in (with_case(text), with_case(unlettered)):
                    meanings[TEXT] = option
    # A number is no index if the options have numbers of their own, or have letters and that text.
    is_lettered_text = options.lettered and TEXT in meanings and isinstance(value, str)
    number = re.fullmatch(r"(\d\d?)(?:\.0)?", label)
    if number and options.fields and not (options.labels[0].isdigit() or is_lettered_text):
        for form, index in ((FROM_0, int(number[1])), (FROM_1, int(number[1]) - 1)):
            if 0 <= index < len(options.texts):
                meanings[form] = options.texts[index]
    return Pick(record.where, field, text, options, meanings)
