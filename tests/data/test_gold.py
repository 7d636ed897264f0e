"""Layouts in which a careless reading gives a wrong reward and no error."""

import csv
import io
import json

import numpy as np
import pytest

from jaxagents.data.reading import read_source
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.baselines import retrieve_then_answer
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode
from tests.scripted import roll


@pytest.fixture
def read(tmp_path):
    def read(content, limit=0, pooled=False, **fields):
        if not isinstance(content, str):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / "set").write_text(content, encoding="utf-8")
        return read_source(tmp_path / "set", fields, limit, pooled=pooled)

    return read


def user(content):
    return {"role": "user", "content": content}


def sheet(records, delimiter=",", case=str, between=()):
    text = io.StringIO()
    rows = [row for record in records for row in (record.values(), *between)]
    csv.writer(text, delimiter=delimiter).writerows([map(case, records[0]), *rows])
    return text.getvalue()


METALS = "Which is a metal?"
LISTED = f"{METALS}\nA. Neon\nB. Zinc\nC. Salt"
# A record, what its question must hold, a right reply and a wrong one.
FLAT = {
    "aliases": ({"question": "Peak?", "answer": "K2<|answer_split|>Qogir"}, "Peak", "qogir", "K3"),
    "latex": ({"question": "Double.", "answer": "$2 a+8$"}, "Double", r"\boxed{8+2a}", "2a-8"),
    "formula list": (
        {"context": "Let a=4.", "question": "1/a?", "final_answer": ["$0.25$"], "answer_type": "N"},
        "Let a=4.\n1/a?",
        r"It is \boxed{\frac14}",
        "-0.25",
    ),
    "body": ({"Body": "Al has 9 figs.", "Question": "Less 4?", "Answer": 5}, "9", "9-4=5", "-5"),
    "unit": ({"body": "Two cats.", "question": "Legs?", "answer": "8 (legs)"}, "cats", "8", "2"),
    "table": (
        {"table": "pen | $3", "question": "Two?", "answer": "6", "ans_type": "integer_number"},
        "pen | $3",
        "They cost $6.",
        "3",
    ),
    "instruction": ({"instruction": "Shout.", "input": "hey", "output": "HEY"}, "hey", "HEY", "ho"),
    "solution": ({"prompt": "Add 8 and 3.", "solution": "11"}, "Add", "I get 11.", "12"),
    "ticket": ({"problem": "No sound.", "answer": "audio cable"}, "No", "An audio cable.", "fan"),
    "path": ({"problem": "Where?", "answer": r"C:\Users\tmp"}, "Where", r"c:\users\TMP", "D:"),
    "date": ({"problem": "When?", "answer": "2020-01-05"}, "When", "2020-01-05", "2020-05-01"),
    "numpy": ({"query": "Who?", "reference": np.array(["Io", "Jo"])}, "Who", "Jo", "IoJo"),
    "wrong answers": (
        {"Question": METALS, "Correct Answer": "Zinc", "Incorrect Answer 1": "Neon"},
        "Neon",
        "Zinc",
        "Neon",
    ),
    "in the question": ({"question": LISTED, "answer": "B"}, LISTED, "zinc", "C"),
    "letter beside text": (
        {"Question": LISTED, "Correct Answer": "Zn", "Correct Choice": "B"},
        LISTED,
        "B",
        "A",
    ),
    "letter as maths": ({"prompt": LISTED, "ability": "math", "gold": "B"}, LISTED, "(B)", "A"),
    "correct": (
        {"question": METALS, "options": ["A)Neon", "B)Zinc", "C)Salt"], "correct": "B"},
        LISTED,
        "B",
        "C",
    ),
    "label and passage": (
        {"passage": "See p. 4.", "question": METALS, "options": ["Neon", "Zinc", "Salt"]}
        | {"answer": None, "label": "B"},
        f"See p. 4.\n{LISTED}",
        "B",
        "A",
    ),
    "one string": (
        {"question": METALS, "options": "a ) Neon , b ) Zinc , c ) Salt", "correct": "b"},
        LISTED,
        "Zinc",
        "Salt",
    ),
    "columns": (
        {"question": METALS, "A": "Neon", "B": "Zinc", "C": "Salt", "D": "", "answer": "B"},
        LISTED,
        "Zinc",
        "D",
    ),
    "numbered columns": (
        {"question": METALS, "option1": "Neon", "option2": "Zinc", "answer": "2"},
        "B. Zinc",
        "B",
        "A",
    ),
}
NESTED = {
    "from and value": (
        {"prompt": [{"from": "human", "value": "Half of 8?"}], "final_answer": "4"},
        "Half of 8?",
        "4",
        "8",
    ),
    "pair": (
        [{"from": "human", "value": "Half of 8?"}, {"from": "gpt", "ground_truth": {"value": 4}}],
        "Half of 8?",
        "4",
        "8",
    ),
    "messages": (
        {"messages": [user("Sky?"), {"role": "assistant", "content": "Blue"}]},
        "Sky?",
        "blue",
        "red",
    ),
    "completion": (
        {"prompt": [user("Sky?")], "completion": [{"role": "assistant", "content": "Blue"}]},
        "Sky?",
        "blue",
        "assistant",
    ),
    "typed": (
        {"prompt": [user([{"type": "text", "text": "Sky?"}])], "answer": "Blue"},
        "Sky?",
        "blue",
        "red",
    ),
    "turns": (
        {"prompt": [user("Take 3."), {"role": "assistant", "content": "Ok"}, user("Square it.")]}
        | {"answer": "9"},
        "User: Take 3.\n\nAssistant: Ok\n\nUser: Square it.",
        "9",
        "3",
    ),
    "keys out of order": (
        {"question": METALS, "options": {"C": "Salt", "A": "Neon", "B": "Zinc"}, "answer": "B"},
        LISTED,
        "B",
        "C",
    ),
    "options in latex": (
        {"problem": r"Odd? $\textbf{(A)}\ 4\qquad\textbf{(B)}\ 5$", "answer": "B"},
        "Odd?",
        r"\boxed{5}",
        "A",
    ),
    "stem": (
        {"question": {"stem": METALS, "choices": [{"text": t} for t in ("Neon", "Zinc", "Salt")]}}
        | {"answerKey": "B"},
        LISTED,
        "B",
        "A",
    ),
}


@pytest.mark.parametrize("name", FLAT | NESTED)
def test_a_shipped_team_is_asked_the_whole_problem_and_scored_rightly(read, chat, name):
    record, shown, right, wrong = (FLAT | NESTED)[name]
    (task,) = read(json.dumps(record, default=str)).tasks
    assert shown in task.question
    scores = [answer_reward(Episode(reply), task).outcome for reply in (right, wrong)]
    assert scores == [1, 0]
    _, sampler = roll(
        chat, lambda team, task: retrieve_then_answer(team, task, hits=0), tasks=[task]
    )
    assert shown in chat.vocabulary.decode(sampler.batches[0][0].prompt)


@pytest.mark.parametrize("name", FLAT)
def test_a_layout_reads_alike_from_any_ordinary_sheet(read, name):
    def essence(content):
        return [(t.question, t.answers, t.gold.get("scorer")) for t in read(content).tasks]

    records = [FLAT[name][0]]
    clean = essence(json.dumps(records, default=str))
    for variant in (
        sheet(records),
        sheet(records, ";", str.upper),
        sheet(records, "\t", str.title, between=[()]),
        "Spring quiz\n" + sheet(records),
    ):
        assert essence(variant) == clean


def test_messages_are_kept_for_the_team_without_the_reply(read):
    asked = [{"role": "system", "content": "Be brief."}, user("Sky?")]
    reading = read([{"messages": [*asked, {"role": "assistant", "content": "Blue"}]}])
    assert (reading.tasks[0].question, reading.tasks[0].info) == ("Sky?", {"messages": asked})
    assert "System messages are in task.info" in reading.summary(["em"])
    with pytest.raises(UserError, match="a part of type 'image'"):
        read([{"prompt": [user([{"type": "image"}])], "answer": "Cat"}])


def test_an_array_of_chats_is_a_task_for_each(read):
    chats = [
        [user(f"Say {word}."), {"role": "assistant", "content": word}] for word in ("ah", "oh")
    ]
    assert [task.answers for task in read(json.dumps(chats)).tasks] == [("ah",), ("oh",)]


def test_what_a_data_frame_prints_into_cells_is_parsed(read):
    prompt = np.array([{"role": "system", "content": "Be brief."}, user("Who's there?")])
    gold = {"ground_truth": {"target": np.array(["Io", "Jo"], dtype=object)}}
    (task,) = read(sheet([{"prompt": prompt, "reward_model": gold}])).tasks
    assert (task.question, task.answers) == ("Who's there?", ("Io", "Jo"))


def test_structured_gold_goes_whole_to_a_reward_of_the_users(read):
    gold = {"target": 12, "numbers": [3, 4]}
    (task,) = read([{"prompt": "Make 12.", "reward_model": {"ground_truth": gold}}]).tasks
    assert (task.answers, task.gold["ground_truth"], task.info) == ((), gold, {})
    with pytest.raises(UserError, match=r"'reward_model\.ground_truth' holds structured gold"):
        answer_reward(Episode("12"), task)


def test_options_kept_apart_from_the_right_one_are_shuffled_by_id(read):
    record = {"question": METALS, "correct_answer": "Zinc", "incorrect_answers": ["Neon", "Salt"]}
    records = [record | {"id": n} for n in range(30)]
    tasks = read(records).tasks
    assert {task.info["choices"].index("Zinc") for task in tasks} == {0, 1, 2}
    assert read(records[::-1]).tasks == tasks[::-1]


def test_lettered_parts_of_a_problem_are_no_options(read):
    (task,) = read([{"problem": "(A) Find x. (B) Double it.", "answer": "14"}]).tasks
    assert (task.gold["scorer"], task.info) == ("math", {})


def quiz(*golds, options=("red", "tan", "blue")):
    return [{"question": f"Q{n}", "options": options, "answer": g} for n, g in enumerate(golds)]


@pytest.mark.parametrize(
    ("records", "first"),
    [
        (quiz(1, 0), "tan"),
        (quiz(1, 3), "red"),
        (quiz("1", "3"), "red"),
        (quiz(*[1] * 300, 3), "red"),
        (quiz(2, 0, options=[1, 2, 3]), "3"),
        (quiz(2, 9, options=[5, 2, 9]), "2"),
    ],
)
def test_the_file_settles_what_a_number_among_options_means(read, records, first):
    assert read(records, limit=1).tasks[0].answers == (first,)


@pytest.mark.parametrize("records", [quiz(1, 2), quiz(0, 3), quiz(2, options=[1, 2, 3, 4])])
def test_a_count_that_the_file_leaves_open_is_refused(read, records):
    with pytest.raises(UserError, match=r"line 1: .* is ambiguous.*answer_form"):
        read(records)


def test_a_mapping_states_the_count_and_the_columns(read):
    records = quiz(2, options=[2, 4, 6])
    forms = ("text", "index_from_1", "index_from_0")
    assert [read(records, answer_form=f).tasks[0].answers[0] for f in forms] == ["2", "4", "6"]
    with pytest.raises(UserError, match="Unknown answer_form"):
        read(records, answer_form="1")
    (task,) = read("question,x,y,answer\nHot?,ice,fire,B\n", choices="x,y").tasks
    assert task.answers == ("fire",)


@pytest.mark.parametrize(
    ("answers", "scorers"),
    [
        (["4", "-2.5", "1,000", "3/4", "Oslo"], ["math"] * 4 + [None]),
        (["1990", "Oslo", "Bern"], [None] * 3),
        ([r"\frac{1}{3}", "7", "[0, 1]", "odd"], ["math"] * 4),
        (["$5 million to $9 million", "C++"], [None] * 2),
    ],
)
def test_the_answers_of_a_file_tell_whether_it_is_maths(read, answers, scorers):
    tasks = read([{"question": "Q", "answer": answer} for answer in answers]).tasks
    assert [task.gold.get("scorer") for task in tasks] == scorers
    assert [task.answers for task in tasks] == [(answer,) for answer in answers]


def sums(count, blank=()):
    return [{"problem": f"{n}+2?", "answer": "" if n in blank else n + 2} for n in range(count)]


def test_a_few_unusable_rows_are_skipped_and_named(read):
    reading = read([*sums(60, blank=[7]), {"problem": "Prove it.", "solution": "Clearly. " * 50}])
    summary = reading.summary(["math"])
    assert len(reading.tasks) == 59
    assert "read 59 rows, skipped 2" in summary
    assert "line 8: field 'answer' is empty" in summary
    assert "line 61: field 'solution' has no final answer" in summary


def test_many_unusable_rows_stop_the_reading(read):
    with pytest.raises(UserError, match=r"line 11: field 'answer' is empty.* 4 of 60"):
        read(sums(60, blank=range(10, 14)))


@pytest.mark.parametrize("count", [20, 2000])
def test_reading_stops_at_the_limit(read, count):
    content = "".join(json.dumps(record) + "\n" for record in sums(count, blank=[1])) + "{cut"
    reading = read(content, limit=8, pooled=True)
    assert [task.answers[0] for task in reading.tasks] == [str(n) for n in (2, *range(4, 11))]
    with pytest.raises(UserError, match="not valid JSON"):
        read(content, limit=count + 1)


def test_a_limit_does_not_shrink_the_corpus_that_a_file_brings(read):
    records = [record | {"context": "Some text."} for record in sums(300)]
    counts = [len(read(records, limit=8, pooled=pooled).tasks) for pooled in (True, False)]
    assert counts == [300, 8]
    with pytest.raises(UserError, match="not valid JSON"):
        read((json.dumps(records[0]) + "\n") * 20 + "{cut", limit=8, pooled=True)


def scores(task, *replies):
    return [answer_reward(Episode(reply), task).outcome for reply in replies]


def scorers(reading):
    return [task.gold.get("scorer") for task in reading.tasks]


def test_each_declared_kind_of_row_has_its_own_scorer(read):
    sums = [{"question": "Q", "answer": r"\frac{1}{3}", "ability": "MATH"}] * 250
    facts = [{"question": "Q", "answer": a, "ability": "fact"} for a in ("Cape Horn", "1616", "Io")]
    reading = read(sums + facts)
    assert scorers(reading)[-4:] == ["math", None, None, None]
    assert scores(reading.tasks[-3], "Horn") == [pytest.approx(2 / 3)]
    assert reading.tasks[0].gold["ability"] == "MATH"


def test_a_limit_changes_no_scorer_of_a_later_kind(read):
    golds = {"quiz": ["Io"] * 199, "dates": ["1616", *["May"] * 9], "sums": ["7"] * 3}
    records = [{"question": "Q", "answer": a, "topic": k} for k in golds for a in golds[k]]
    whole = scorers(read(records, kind="topic"))
    assert whole == [None] * 209 + ["math"] * 3
    assert scorers(read(records, limit=200, kind="topic")) == whole[:200]


def test_code_is_scored_as_code_whatever_its_row_is_marked_as(read):
    call = '<call>{"name": "book", "arguments": {"days": 2}}</call>'
    (task,) = read([{"prompt": "Book.", "ability": "math", "gold": call}]).tasks
    assert task.gold["scorer"] == "code"
    assert scores(task, call, call.replace("book", "pay")) == [1, 0]
    # SQLite cannot parse the last, but its neighbours tell what it is.
    queries = ["SELECT x FROM t", "SELECT y FROM t", "SELECT TOP 1 x FROM t"]
    assert scorers(read([{"question": "Q", "answer": q} for q in queries])) == ["code"] * 3
    (task,) = read([{"question": "Output?", "answer": "[1, 2]", "scorer": "code"}]).tasks
    assert scores(task, "[1,2]", "1") == [1, 0]


CALLING = {"role": "assistant", "content": "Sure.", "tool_calls": [{"function": {"name": "dim"}}]}


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Dim it.", "answer": {"name": "dim", "value": 5}},
        {"messages": [user("Dim it."), CALLING]},
        {"prompt": [user("Dim it.")], "completion": [CALLING]},
    ],
)
def test_a_tool_call_is_not_reduced_to_a_text_inside_it(read, record):
    with pytest.raises(UserError, match=r"holds structured gold.*Set `reward`"):
        scores(read([record]).tasks[0], "5")


def sheet_of(*golds, delimiter=";"):
    return sheet([{"question": "Q", "answer": gold} for gold in golds], delimiter)


@pytest.mark.parametrize("delimiter", ";,\t")
def test_decimal_commas_are_read_as_decimals(read, delimiter):
    golds = ("4,5", "1,375", "2.500", "-1.234,75", "1\u202f200,5", "2,5E-03", "#### 1,250", "9,5 %")
    tasks = read(sheet_of(*golds, delimiter=delimiter)).tasks
    wanted = ["4.5", "1.375", "2500", "-1234.75", "1200.5", "2.5E-03", "1.250", "9.5 %"]
    assert [task.answers[0] for task in tasks] == wanted
    assert scores(tasks[0], "Es sind 4,5.", "4.5", "5,4", "45") == [1, 1, 0, 0]
    assert scores(tasks[1], "1,375", r"\boxed{1{,}375}", "1.375", "1375") == [1, 1, 1, 0]
    assert scores(tasks[2], "2.500", "2500", "2,5") == [1, 1, 0]


def test_decimal_commas_among_text_and_typed_numbers(read):
    golds = ("0,75 l", "1,125 kg", "Bonn", "2,4-Dinitrophenol", 1.125)
    tasks = read([{"question": "Q", "answer": gold} for gold in golds]).tasks
    assert [task.answers[0] for task in tasks] == ["0.75 l", "1.125 kg", *golds[2:4], "1.125"]
    assert scores(tasks[1], "1,125 kg", "1125 kg") == [1, 0.5]


@pytest.mark.parametrize("golds", [("1,250", "7"), ("1.250",), ("4,5", "2.75"), ("4,5", r"\pi")])
def test_a_decimal_mark_that_the_file_leaves_open_is_refused(read, golds):
    with pytest.raises(UserError, match=r"line 2: the gold .* is ambiguous.*decimal_mark=comma"):
        read(sheet_of(*golds))


def test_the_decimal_mark_is_stated_or_settled_by_a_later_row(read):
    for mark, wanted in (("point", [1, 0]), ("comma", [0, 1])):
        assert scores(read(sheet_of("1,250"), decimal_mark=mark).tasks[0], "1250", "1.25") == wanted
    assert read(sheet_of(*["1,250"] * 300, "0,5"), limit=1).tasks[0].answers == ("1.250",)
    solutions = read(sheet_of("4,5", r"\pi", "2.75")).tasks[0]
    assert scores(solutions, "5, 4", "4.5") == [1, 0]


def test_a_text_among_numbers_is_pointed_out(read):
    summary = read(sheet_of(*"1234", "n/a")).summary(["math"])
    assert "line 6: the gold 'n/a' is text among numbers" in summary
