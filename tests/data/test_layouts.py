import json

import pytest

from jaxagents.data.reading import read_tasks
from jaxagents.scorers.table import scorer_for
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage


@pytest.fixture
def read(tmp_path):
    def read(*records, fields=None):
        path = tmp_path / "tasks.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_tasks(str(path), fields)

    return read


@pytest.mark.parametrize(
    ("gold", "answers"),
    [
        ("Paris", ("Paris",)),
        (1990, ("1990",)),
        (1990.0, ("1990",)),
        (0, ("0",)),
        (False, ("no", "false")),
        (["Paris", 75, "", "Paris"], ("Paris", "75")),
        ('["Paris", "Lutetia"]', ("Paris", "Lutetia")),
        ("['Paris', \"l'Isle\"]", ("Paris", "l'Isle")),
        ("['Paris' 'Lutetia'\n 'Paname']", ("Paris", "Lutetia", "Paname")),
        ("[1990, 1991]", ("1990", "1991")),
        ("[citation needed]", ("[citation needed]",)),
        ("Paris, France", ("Paris, France",)),
        ("{1, 2}", ("{1, 2}",)),
        ({"text": ["Paris"], "answer_start": [3]}, ("Paris",)),
        ({"Value": "Paris", "Aliases": ["Paname"]}, ("Paris", "Paname")),
        ([{"number": "", "spans": [], "date": {"month": "May", "year": "1990"}}], ("May 1990",)),
    ],
)
def test_gold_of_any_form_becomes_a_tuple_of_texts(read, gold, answers):
    assert read({"question": "q", "answer": gold})[0].answers == answers


def test_a_broken_list_in_a_string_is_refused(read):
    with pytest.raises(UserError, match="line 1: field 'answer' looks like a list"):
        read({"question": "q", "answer": "['Paris', 'l'Isle']"})


def test_squad_gives_a_task_for_each_question(read):
    questions = [
        {"id": "a", "question": "Where?", "answers": [{"text": "Here", "answer_start": 0}] * 2},
        {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Place", "paragraphs": [{"context": "Here it is.", "qas": questions}]}
    first, second = read({"version": "v2.0", "data": [article]})
    assert (first.id, first.question, first.answers) == ("a", "Where?", ("Here",))
    assert first.passages == first.evidence == (Passage("Place", "Here it is."),)
    assert second.answers == ("",)


def test_hotpotqa_reads_alike_in_its_three_layouts(read):
    facts = {"title": ["B", "B", "Absent"], "sent_id": [0, 9, 0]}
    context = {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three.", "Four."]]}
    official = {
        "context": list(zip(*context.values(), strict=True)),
        "supporting_facts": list(zip(*facts.values(), strict=True)),
    }
    hub = {"context": context, "supporting_facts": facts}
    in_cells = {key: repr(json.loads(json.dumps(value))) for key, value in official.items()}
    for layout in (official, hub, {"metadata": hub}, in_cells):
        (task,) = read({"question": "q", "answer": "a", **layout})
        assert task.passages == (Passage("A", "One. Two."), Passage("B", "Three. Four."))
        assert task.evidence == (Passage("B", "Three. Four."), Passage("Absent", ""))


def test_a_flag_written_as_text_is_understood(read):
    flags = {"a": "False", "b": "true"}
    paragraphs = [{"text": text, "is_supporting": flag} for text, flag in flags.items()]
    (task,) = read({"question": "q", "answer": "a", "paragraphs": paragraphs})
    assert task.evidence == (Passage("", "b"),)


@pytest.mark.parametrize(
    "record",
    [
        {"choices": ["7", "2", "1"], "answer": "2", "answer_idx": 1},
        {"choices": ["7", "2", "1"], "answer": "B"},
        {"options": [{"B": "2", "A": None}, {"A": "7"}, {"C": "1"}], "answer": "B"},
        {"options": ["A. 7", "B. 2", "C. 1"], "answer": "2"},
        {"options": {"A": "7", "B": "2", "C": "1"}, "answer_idx": "B"},
        {"choices": {"text": ["7", "2", "1"], "label": ["1", "2", "3"]}, "answerKey": "2"},
    ],
)
def test_multiple_choice_in_each_layout(read, record):
    (task,) = read({"question": "Even?", **record})
    assert task.question == "Even?\nA. 7\nB. 2\nC. 1"
    assert (task.answers, task.info) == (("2",), {"choices": ("7", "2", "1")})
    assert scorer_for(task) == "choice"


def test_an_answer_that_is_both_a_label_and_a_text_needs_its_index(read):
    record = {"question": "Blood group?", "choices": ["O", "A", "B"], "answer": "A"}
    with pytest.raises(UserError, match="field 'answer' is ambiguous"):
        read(record)
    assert read(record | {"answer_idx": 1})[0].answers == ("A",)
    with pytest.raises(UserError, match="names none of the options"):
        read(record | {"answer": 4})


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"question": "q", "answer": "2 * 600 = 1,200\n#### 1,200"}, "1200"),
        ({"problem": "q", "answer": "[0, 1]"}, "[0, 1]"),
        ({"problem": "q", "solution": r"\boxed{1} or \boxed{\frac{1}{2}}."}, r"\frac{1}{2}"),
        ({"pid": "0", "query": "q", "answer": 204}, "204"),
        ({"question": "q", "answer": "[0, 1]", "scorer": "math"}, "[0, 1]"),
        (
            {
                "prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}],
                "ability": "math",
                "reward_model": {"ground_truth": "72"},
            },
            "72",
        ),
    ],
)
def test_maths_layouts(read, record, answer):
    (task,) = read(record)
    assert (task.question, task.answers, scorer_for(task)) == ("q", (answer,), "math")


def test_fields_that_are_not_understood_are_hidden_from_the_team(read):
    (task,) = read({"question": "q", "answer": "a", "explanation": "because a"})
    assert task.gold == {"explanation": "because a"}
    assert "because" not in repr(task.without_gold())


def test_a_mapping_overrides_the_usual_names(read):
    record = {"question": "decoy", "Frage": "q", "meta": {"Lösung": ["a"]}, "nr": 4, "hint": "h"}
    fields = {"question": "frage", "answers": "meta.lösung", "id": "nr", "info": "hint"}
    (task,) = read(record, fields=fields)
    assert (task.id, task.question, task.answers, task.info) == ("4", "q", ("a",), {"hint": "h"})
    with pytest.raises(UserError, match=r"field 'meta\.nr' is missing"):
        read(record, fields=fields | {"id": "meta.nr"})
    with pytest.raises(UserError, match="Did you mean 'answers'"):
        read(record, fields={"answer": "x"})


def test_tasks_without_answers_are_read_only_when_that_is_asked_for(read):
    with pytest.raises(UserError, match="answers= for none"):
        read({"prompt": "Write a poem.", "reply": "Roses"})
    assert read({"prompt": "Write a poem."}, fields={"answers": ""})[0].answers == ()


def test_ids_are_distinct_and_survive_reordering(read):
    a, b = ({"question": question, "answer": "x"} for question in "ab")
    ids = [task.id for task in read(a, b, a, a | {"id": 0}, b | {"id": 0})]
    assert len(set(ids)) == 5
    assert ids[3:] == ["0", "0#2"]
    assert [task.id for task in read(b, a)] == [ids[1], ids[0]]


NESTED = {
    "turns": [{"said": "Hi"}, {"said": "Sky?"}, {"said": "Blue"}],
    "turns_1": "decoy",
    "notes": '[{"by": ["Al", "Bo"]}, {"by": ["Cy"]}, {}]',
}


@pytest.mark.parametrize(
    ("path", "answers"),
    [
        ("turns.0.said", ("Hi",)),
        ("Turns.-1.Said", ("Blue",)),
        ("turns.*.said", ("Hi", "Sky?", "Blue")),
        ("notes.0.by.-1", ("Bo",)),
        ("notes.*.by.0", ("Al", "Cy")),
    ],
)
def test_a_mapping_reaches_into_lists(read, path, answers):
    (task,) = read(NESTED, fields={"question": "turns.1.said", "answers": path})
    assert (task.question, task.answers) == ("Sky?", answers)


@pytest.mark.parametrize("path", ["turns.3", "turns.-4", "turns.*.sad", "turns.0.said.0"])
def test_a_path_that_leads_nowhere_is_refused_with_those_that_do(read, path):
    with pytest.raises(UserError, match=r"is missing.* answers=turns\.-1\.said \('Blue'\)"):
        read(NESTED, fields={"question": "turns.1.said", "answers": path})


def test_a_refusal_prints_a_mapping_that_works(read):
    record = {"question": ["Even?", "Why?"], "options": [{"n": 7, "k": "x"}, {"n": 2, "k": "y"}]}
    record["answer"] = "B"
    with pytest.raises(UserError, match=r"question=question\.0 \('Even\?'\)"):
        read(record)
    with pytest.raises(UserError, match=r"choices=options\.\*\.n"):
        read(record, fields={"question": "question.0"})
    (task,) = read(record, fields={"question": "question.0", "choices": "options.*.n"})
    assert (task.question, task.answers) == ("Even?\nA. 7\nB. 2", ("2",))


def test_one_turn_in_a_list_of_turns_is_a_chat_and_several_need_a_mapping(read):
    turn = [{"role": "user", "content": "Sky?"}]
    assert read({"question": [turn], "answer": "Blue"})[0].question == "Sky?"
    with pytest.raises(UserError, match=r"question=question\.0\.0\.content"):
        read({"question": [turn, turn], "answer": "Blue"})
