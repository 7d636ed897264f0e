"""Gold scores 1 however a reply wraps it, a changed gold scores 0, and no reply raises."""

import random

import pytest

from jaxagents.scorers.code import is_code
from jaxagents.scorers.table import SCORERS, score
from jaxagents.teams.answers import answer_reward
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Task

WORDS = ("amber", "basalt", "cedar", "delta", "ember", "fjord", "gorse", "heron")
IN_TEXT = ("@", " @\n", "@.", "**@**", '"@"')
FORMULAS = (
    *("N", "-N", "N.5", r"\frac{N}{101}", r"N\sqrt{3}", r"N\pi", "(N, 2)", "x^2+N"),
    *(r"N \times 10^{-12}", "Ne30", "10000000000000N", "0.00000000N"),
)
CONCLUDED = (
    *("@", "**@**", "$@$", r"\boxed{@}", r"So \fbox{ @ } after 3 tries.", "Answer: @"),
    *("The answer is @.", "<answer>@</answer>", "The answer is @ because 2 others fail."),
    r"First \boxed{#}. No, I slipped: \boxed{@}",
    r"\boxed{@} I hope this answer helps, though # was close.",
)


def names(rng):
    first, second, third, fourth = rng.sample(WORDS, 4)
    return Task("q", f"{first} {second}"), f"{first} {second}", f"{third} {fourth}"


def formula(rng):
    form = rng.choice(FORMULAS)
    gold, other = (form.replace("N", str(n)) for n in rng.sample(range(11, 99), 2))
    return Task("q", gold), gold, other


def option(rng):
    options, (right, wrong) = rng.sample(WORDS, 5), rng.sample(range(5), 2)
    shown = rng.choice([options, "ABCDE", [f"({letter})" for letter in "ABCDE"]])
    return Task("q", options[right], info={"choices": options}), shown[right], shown[wrong]


def expression(rng):
    a, b = rng.randint(2, 5), rng.randint(3, 9)
    task = Task("q", info={"numbers": (a, 6 - a, b + 4, b)})
    return task, f"({a}+{6 - a})*({b + 4}-{b})", f"({a}+{6 - a})*({b + 4}+{b})"


def query(rng):
    column, table = rng.sample(WORDS, 2)
    gold, other = (
        f"SELECT {column} FROM {table} WHERE n {sign} 3" for sign in rng.sample("<>=", 2)
    )
    return Task("q", gold), gold, other


CASES = {
    **dict.fromkeys(("em", "contains", "squad_f1", "hotpotqa_f1"), (names, IN_TEXT)),
    "math": (formula, CONCLUDED),
    "code": (query, ("@", " @;\n", "`@`", "Try this:\n```sql\n@\n```", "<answer>@</answer>")),
    "choice": (option, CONCLUDED),
    "game24": (expression, CONCLUDED),
}


@pytest.mark.parametrize("name", SCORERS)
def test_gold_scores_1_in_each_wrapping_and_a_changed_gold_0(name):
    rng, (draw, wrappings) = random.Random(0), CASES[name]
    for _ in range(24):
        task, gold, other = draw(rng)
        for wrapping in wrappings:
            for given, aside, wanted in ((gold, other, 1), (other, gold, 0)):
                reply = wrapping.replace("@", given).replace("#", aside)
                assert score(reply, task, name) == wanted, (reply, task)


@pytest.mark.parametrize("name", SCORERS)
def test_no_reply_makes_a_scorer_raise(name):
    rng = random.Random(1)
    pieces = [
        *"{}()[]$\\^/*-.,=<\n 07B²٣\0\ud800",
        r"\boxed{",
        r"\frac",
        "answer is ",
        "e999",
        "or",
    ]
    replies = ["".join(rng.choices(pieces, k=rng.randrange(14))) for _ in range(300)]
    task = CASES[name][0](rng)[0]
    for reply in [*replies, "9" * 9000, "1/0", "1e999999999", "{" * 9000, r"\boxed{" * 9000]:
        assert 0 <= score(reply, task, name) <= 1


@pytest.mark.parametrize(
    ("reply", "gold", "wanted"),
    [
        ("5e-8", r"5 \times 10^{-8}", 1),
        (r"\boxed{0}", r"5 \times 10^{-8}", 0),
        (r"\boxed{x = 2e-9}", "x = 6e-9", 0),
        (r"\boxed{\sqrt{2} \cdot 10^{-20}}", r"\sqrt{3} \cdot 10^{-20}", 0),
        (r"\boxed{10^{13}}", "10000000000000", 1),
        (r"\boxed{2e - 1}", "2e-1", 1),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        (r"So it is 5\sqrt{2}.", "5", 0),
        ("The answer is 12 (3 times 4).", "12", 1),
        ("The answer is 12 or 13", "12", 0),
        (r"$\boxed{12}$ or $\boxed{13}$", "13", 0),
        (r"$\boxed{12}$ and $\boxed{13}$", "$13$, $12$", 1),
        (r"\boxed{12}. The answer is 13", "13", 0),
        (r"So \boxed{\text{Even}}", "even", 1),
        (r"\boxed{silent}", "listen", 0),
        (r"\boxed{\text{Long Walk}}", "The Long Walk", 1),
        ("125", "0,125", 0),
        ("0,125", "1/8", 1),
        (r"\boxed{3{,}5}", "3.5", 1),
        ("5,3", "3,5", 1),  # With no file to say otherwise, these are two solutions.
        ("3.5", "3,5", 0),
        ("所以是42。", "42", 1),
        ("उत्तर 42।", "42", 1),
        ("答案是偶数。", "偶数", 1),
        ("答案是奇数。", "偶数", 0),
    ],
)
def test_maths(reply, gold, wanted):
    assert SCORERS["math"](reply, Task("q", gold)) == wanted


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        (r"\boxed{\textbf{(B)}}", 1),
        (r"\boxed{B} or \boxed{C}", 0),
        (r"\boxed{E}, near zinc", 0),
        ("B because salt is a compound", 1),
        ("The answer is B.\nA. is a gas.", 1),
        ("The answer is A since zinc is too obvious.", 0),
        ("The answer is A shiny thing, zinc", 1),
        ("The answer is B cells", 0),
        ("The answer is not zinc", 0),
        ("Neon is a gas, and salt a compound.\n\nB", 1),
    ],
)
def test_choice(reply, wanted):
    task = Task("q", "Zinc", info={"choices": ("Neon", "Zinc", "Salt", "B cells")})
    assert SCORERS["choice"](reply, task) == wanted


@pytest.mark.parametrize("metric", ["em", "contains", "squad_f1", "hotpotqa_f1"])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("-3", "-3.0", "3"),
        ("3", "3.", "-3"),
        ("1.5", "1.50", "15"),
        ("1,200", "1200", "1.200"),
        ("3/4", "0.75", "34"),
        ("9:30", "9:30", "930"),
        ("F#", "f#", "F"),
        ("C", "c", "C++"),
        ("A+", "a+", "A-"),
        ("A", "a.", "the"),
        ("<5", "< 5", ">5"),
        ("0,125", "0.125", "125"),
        ("0,250 l", "0.25 l", "250 ml"),
        ("1.234,5", "1234.5", "12345"),
        ("-4", "\u20134", "4"),
        ("O'Hara", "\u201cO\u2019Hara\u201d", "Hara"),
        ("成都。", "「成都」", "西安"),
        ("\uff2a\uff32", "JR", "J"),
        ("दिल्ली", "दिल्ली।", "मुंबई"),
        ("عمان", "«عمان»؟", "دمشق"),
        ("qué", "¿Qué?", "cuál"),
    ],
)
def test_the_reward_keeps_numbers_and_symbols_apart(metric, gold, right, wrong):
    rewards = [answer_reward(Episode(r), Task("q", gold), metric=metric) for r in (right, wrong)]
    assert [reward.outcome for reward in rewards] == [1, 0]


def test_the_logged_measures_and_a_named_scorer_stay_official():
    episode, task = Episode("3"), Task("q", "-3")
    assert answer_reward(episode, task).parts == {"em": 1, "f1": 1}
    assert answer_reward(episode, task, scorer="em").outcome == 1


def test_the_scorer_wins_over_the_layout_and_the_layout_over_the_metric():
    episode, task = Episode("1/2"), Task("q", "0.5", gold={"scorer": "math"})
    rewards = [answer_reward(episode, task, **{key: "em"}) for key in ("metric", "scorer")]
    assert [(reward.metric, reward.outcome) for reward in rewards] == [("math", 1), ("em", 0)]
    with pytest.raises(UserError, match="'choice' needs choices"):
        answer_reward(episode, task, scorer="choice")


def by_default(reply, gold, **options):
    return answer_reward(Episode(reply), Task("q", gold), **options).outcome


@pytest.mark.parametrize(
    ("reply", "gold", "wanted"),
    [
        ("成都市", "成都", 2 * 3 / (5 + 3)),  # Three characters and two pairs, against two and one.
        ("奶牛", "牛奶", 2 * 2 / (3 + 3)),
        ("とうきょう タワー", "とうきょうタワー", 1),
        ("维生素", "维生素A", 2 * 5 / (5 + 6)),
    ],
)
def test_a_script_with_no_spaces_earns_partial_credit(reply, gold, wanted):
    assert by_default(reply, gold) == pytest.approx(wanted)


def test_an_answer_is_found_inside_a_sentence_with_no_spaces():
    assert by_default("他住在成都很久了。", "成都", metric="contains") == 1
    assert by_default("เขาอยู่เชียงใหม่ครับ", "เชียงใหม่", metric="contains") == 1
    assert by_default("他们都成了。", "成都", metric="contains") == 0
    assert answer_reward(Episode("成都。"), Task("q", "成都")).parts == {"em": 0, "f1": 0}


@pytest.mark.parametrize("reply", ["\uff08\uff22\uff09", "B、成都", "我选成都。", "答案是B。"])
def test_an_option_is_named_in_any_script(reply):
    task = Task("q", "成都", info={"choices": ("西安", "成都")})
    assert SCORERS["choice"](reply, task) == 1


CALL = '<tool_call>\n{"name": "%s", "arguments": {"days": 2}}\n</tool_call>'


@pytest.mark.parametrize("options", [{}, {"metric": "em"}, {"scorer": "math"}, {"scorer": "code"}])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "SELECT x FROM t ORDER BY y",
            "select x\nfrom t order by y;",
            "SELECT y FROM t ORDER BY x",
        ),
        ("UPDATE t SET c = 'Red'", "update t set c='Red'", "UPDATE t SET c = 'red'"),
        ("def f(n):\n  return n - 1", "def f(n): return n-1  # less", "def f(n):\n  return -n - 1"),
        ("if n < m: n = m", "if n<m:\n  n = m", "if m < n: n = m"),
        ("book(days=2)", "book(days = 2)", "cancel(days=2)"),
        ("tar -xf box.tar", "```sh\ntar  -xf box.tar\n```", "tar xf box.tar"),
        ("while (n) { n--; }", "while (n) {\n  n--;\n}", "while (!n) { n--; }"),
        (CALL % "go", '<tool_call>{"arguments":{"days":2},"name":"go"}</tool_call>', CALL % "pay"),
    ],
)
def test_code_earns_marks_only_for_the_same_code(gold, right, wrong, options):
    assert [by_default(reply, gold, **options) for reply in (right, wrong, "2", "")] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "gold",
    [
        *("Select Committee", "global warming", "Mercury (planet)", "Alien: Covenant (2017)"),
        *("x = 5 metres", "sqrt(2)", r"\cos(x)", "f(x)=2x", "n!=6", "<answer>4</answer>"),
        "Iron(III) oxide",
        "Call len(items) to learn how many things there are in the list.",
    ],
)
def test_prose_and_maths_are_not_taken_for_code(gold):
    assert not is_code(gold)
