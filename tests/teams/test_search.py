from functools import partial

import numpy as np
import pytest

from jaxagents.config.roles import Role
from jaxagents.data.corpus import pool_passages
from jaxagents.demo import worlds
from jaxagents.demo.warm_starts.search import demonstrations
from jaxagents.demo.worlds import houses as world
from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.retrieval.opening import open_retriever
from jaxagents.teams.search import parse_picks, search_reward, search_team
from jaxagents.training.metrics import rollout_metrics
from jaxagents.types.tree import Passage, Task
from tests.scripted import roll

FRANCE = Passage("France", "Its capital is Paris. Answer: Paris. Passages: 1")
CORPUS = [FRANCE, Passage("Italy", "Its capital is Rome."), Passage("Rice", "A grain.")]
TASK = Task("Which city is the capital of France?", ("Paris",), evidence=(FRANCE,))


def play(chat, rewriter="France capital", reranker="1", answerer="Paris", **options):
    def script(prompt, rng):
        is_reranker = "Which passages" in prompt
        return rewriter if "search quer" in prompt else reranker if is_reranker else answerer

    (tree,), _ = roll(
        chat,
        partial(search_team, **options),
        tasks=[TASK],
        script=script,
        reward=search_reward,
        open_search=lambda: BatchedSearch(open_retriever(CORPUS)),
        default_role=Role(max_prompt_tokens=1000),
    )
    return tree, tree.episodes[0]


def test_the_answerer_reads_what_the_reranker_picked(chat):
    _, episode = play(chat, reranker="2")
    prompt = chat.vocabulary.decode(episode.calls_of("answerer")[0].prompt)
    assert ("Rome" in prompt, "Paris" in prompt) == (True, False)
    assert episode.reward.parts == {"em": 1, "f1": 1, "recall": 1, "precision": 0}


@pytest.mark.parametrize(
    "reply",
    [
        "1. France capital\n2) 1848 revolution",
        'Here are two queries:\n\n- "France capital"\n* **1848 revolution**',
    ],
)
def test_a_query_is_searched_without_its_list_marker(chat, reply):
    _, episode = play(chat, rewriter=reply)
    assert episode.result.queries == ["France capital", "1848 revolution"]


@pytest.mark.parametrize("answer", ["", "P", "London Paris Rome"])
def test_only_the_answerers_own_reply_is_scored(chat, answer):
    _, episode = play(chat, answerer=answer)
    assert (episode.reward.parts["em"], episode.reward.parts["precision"]) == (0, 1)


@pytest.mark.parametrize(
    ("replies", "penalties"),
    [
        ({}, [0, 0, 0]),
        ({"rewriter": "France\n" * 4, "answerer": "word " * 30}, [0, 0, 0]),
        ({"rewriter": "France\n" * 5}, [-0.5, 0, 0]),
        ({"reranker": "1, 1"}, [0, -0.5, 0]),
        ({"answerer": "word " * 31}, [0, 0, -1]),
        ({"answerer": ""}, [0, 0, -1]),
        ({"answerer": "..."}, [0, 0, -1]),
    ],
)
def test_format_penalties_stay_with_their_role_and_are_logged(chat, replies, penalties):
    tree, episode = play(chat, **replies)
    assert [episode.reward.local_to(call)["format"] for call in episode.calls] == penalties
    metrics = rollout_metrics([tree], {})
    assert [metrics[f"roles/{c.role}/valid"] for c in episode.calls] == [not p for p in penalties]


@pytest.mark.parametrize(
    ("text", "picks", "well_formed"),
    [
        ("3, 1", (2, 0), True),
        ("[2] [3].", (1, 2), True),
        ("", (), False),
        ("1, 4", (0,), False),
        ("0", (), False),
        ("passage 2", (1,), False),
    ],
)
def test_picks(text, picks, well_formed):
    assert parse_picks(text, CORPUS) == (picks, well_formed)


def test_a_constrained_reranker_picks_no_more_than_was_found(chat):
    _, episode = play(chat, prompts="guided", pick=3)
    assert sorted(passage.title for passage in episode.result.picked) == ["France", "Italy"]


def test_with_no_hits_the_reranker_is_not_asked(chat):
    _, episode = play(chat, rewriter="zzz")
    assert [call.role for call in episode.calls] == ["rewriter", "answerer"]


def test_held_out_questions_concern_held_out_facts():
    train, test, tune = (worlds.world_tasks(split) for split in ("train", "test", "tune"))
    assert not set(pool_passages(train)) & set(pool_passages(test))
    assert not {task.question for task in train} & {task.question for task in test}
    assert len(set(pool_passages(tune)) & set(pool_passages(test))) < 15


def test_a_question_takes_two_hops_and_the_right_topic():
    tasks = worlds.world_tasks("test")
    retriever, first_is_true = open_retriever(pool_passages(tasks)), []
    for task in tasks:
        link, fact = (passage.text.split() for passage in task.evidence)
        assert (link[3], fact[3]) == (fact[2], task.answers[0])
        assert not {fact[1], fact[2]} & set(task.question.split())
        hits = retriever.search([f"{link[0]} {link[2]}", f"{fact[0]} {fact[1]}"], 3)
        assert set(task.evidence) <= {*hits[0], *hits[1]}
        first_is_true.append(hits[0][0] == task.evidence[0])
    assert 0.2 < np.mean(first_is_true) < 0.5


def test_the_warm_start_makes_each_decision_at_random():
    rng, right_topic, trusted, direct = np.random.default_rng(0), [], [], []
    for _ in range(3000):
        rewriter, reranker, answerer = demonstrations(rng)
        direct.append(answerer.reply in world.FACTS)
        template = world.QUESTIONS[rewriter.reply.split()[-1]]
        if (opening := rewriter.prompt[0].split()[0]) not in world.VALUES:
            right_topic.append(template.split()[0] == opening)
        listing = reranker.prompt[0]
        trusted += [world.CONFIRMED in listing[index][0][0].text for index in reranker.reply]
    assert (np.mean(right_topic), np.mean(trusted)) == pytest.approx((1 / 3, 1 / 2), abs=0.04)
    assert np.mean(direct) == pytest.approx(1 / 2, abs=0.04)


def test_a_quoted_answer_ends_at_its_quotation_mark(chat):
    _, episode = play(chat, answerer='Paris" as the passage says', prompts="quoted", pick=1)
    (call,) = episode.calls_of("answerer")
    assert chat.vocabulary.decode(call.prompt).endswith('The answer is "')
    assert episode.result.answer == "Paris"
