from functools import partial

import pytest

from jaxagents import Batch, Fork, Passage, Task
from jaxagents.config.roles import Role
from jaxagents.credit.groups import candidates, local
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.baselines import retrieve_then_answer, searched_reward, searching_agent
from jaxagents.teams.hierarchy import cascade_team, leader_team
from jaxagents.teams.hierarchy_rewards import cascade_reward, leader_reward
from tests.scripted import roll


async def library(queries, k):
    return [[Passage("Hit", f"about {query}")] for query in queries]


def run(chat, team, reward, script, *forks):
    settings = {"default_role": Role(max_prompt_tokens=3000), "open_search": lambda: library}
    tasks = [Task("Q", "Paris")]
    return roll(chat, team, *forks, tasks=tasks, script=script, reward=reward, **settings)[0][0]


def after_the_example(prompt):
    return prompt.rpartition("Question: ")[2]


def searcher(prompt, searches):
    if after_the_example(prompt).count("Results:") < searches:
        return "I wonder. <search>x</search>"
    return "<report>found</report>" if "<report>" in prompt else "<answer>Paris</answer>"


def led(prompt, rng):
    if "You lead" in prompt:
        waves = ["<subtask>need 2</subtask><subtask>need 1</subtask>", "<subtask>need 1</subtask>"]
        return [*waves, "<evidence>3, 1</evidence>"][
            after_the_example(prompt).count("<|im_start|>user")
        ]
    if "Question: need" in prompt:
        return searcher(prompt, int(prompt.partition("Question: need ")[2][0]))
    return rng.choice(["Paris", "Rome"])


def test_the_worked_leader_reward_and_candidates_compared_within_an_episode(chat):
    tree = run(chat, leader_team, leader_reward, led, Fork(4))
    credits = local(Batch([tree])) | candidates(Batch([tree], roles=frozenset({"answerer"})))
    assert {episode.reward.outcome for episode in tree.episodes} == {0, 1}
    for episode in tree.episodes:
        assert [len(wave) for wave in episode.result.waves] == [2, 1]
        # C is 3: the first wave's searches took two steps, and the second's one.
        assert credits[episode.calls[0]].reward == pytest.approx(0.95)
        answers = episode.calls_of("answerer")
        assert episode.reward.outcome == (answers[0].reply.text == "Paris")
        assert [credits[c].reward for c in answers] == [c.reply.text == "Paris" for c in answers]
        assert sum(credits[c].advantage for c in answers) == pytest.approx(0, abs=1e-9)


def test_an_empty_query_is_bad_format_and_earns_no_bonus(chat):
    tree = run(chat, cascade_team, cascade_reward, lambda prompt, rng: "<search> </search>")
    (episode,) = tree.episodes
    earned = episode.reward.local_to(episode.calls_of("searcher")[-1])
    assert (len(episode.calls_of("searcher")), earned["searches"], earned["format"]) == (1, 0, -1)


@pytest.mark.parametrize("team", [cascade_team, leader_team, retrieve_then_answer])
def test_a_quoted_answer_ends_at_its_quotation_mark(chat, team):
    team = partial(team, prompts="quoted")
    (episode,) = run(chat, team, answer_reward, lambda prompt, rng: 'Paris" I think').episodes
    prompt = chat.vocabulary.decode(episode.calls_of("answerer")[0].prompt)
    assert (prompt.endswith('The answer is "'), str(episode.result)) == (True, "Paris")


def test_a_quoted_searcher_reads_its_passages_and_then_the_question(chat):
    async def one_passage(queries, k):
        return [[Passage("Hit", "On Paris.")] for _ in queries]

    def script(prompt, rng):
        return f'{rng.random()}"' if prompt.endswith('query: "') else 'Paris"'

    team = partial(cascade_team, prompts="quoted", searches=1, hits=1, candidates=1)
    (tree,), _ = roll(chat, team, Fork(32), script=script, open_search=lambda: one_passage)
    episodes = [episode for episode in tree.episodes if episode.result.reports[0].results][:2]
    (_, query, report, answer), (_, other_query, other_report, _) = (e.calls for e in episodes)
    assert query.reply.text != other_query.reply.text
    assert list(report.prompt) == list(other_report.prompt)
    (passage,) = episodes[0].result.reports[0].passages
    assert f"{passage}\n\nQuestion: q<|im_end|>" in chat.vocabulary.decode(report.prompt)
    assert f'{passage}\nThe answer is "Paris".\n' in chat.vocabulary.decode(answer.prompt)


@pytest.mark.parametrize("answer", ["n < 5", "List<int>"])
def test_an_answer_may_hold_an_angle_bracket(chat, answer):
    reply = f"No <search> is needed. <answer>{answer}</answer>"
    (episode,) = run(chat, searching_agent, searched_reward, lambda prompt, rng: reply).episodes
    assert (episode.result.text, episode.result.well_formed) == (answer, True)


def test_the_step_budget_ends_the_waves(chat):
    (episode,) = run(chat, partial(leader_team, steps=6), leader_reward, led).episodes
    assert len(episode.result.waves) == 1
    assert episode.reward.local_to(episode.calls_of("leader")[-1])["format"] == -1


def test_the_leader_is_told_only_what_it_may_do_now(chat):
    (episode,) = run(chat, partial(leader_team, waves=2), leader_reward, led).episodes
    prompts = [chat.vocabulary.decode(call.prompt) for call in episode.calls_of("leader")]
    requests = [prompt.rpartition("<|im_start|>user")[2] for prompt in prompts]
    offers = [("<subtask>" in request, "<evidence>" in request) for request in requests]
    assert offers == [(True, False), (True, True), (False, True)]


@pytest.mark.parametrize(("searches", "reward"), [(0, 0.9), (1, 0.95), (3, 1.0), (9, -0.1)])
def test_the_cascades_searcher_earns_the_teams_score_and_a_bonus(chat, searches, reward):
    def script(prompt, rng):
        return searcher(prompt, searches) if "<search>" in prompt else "Paris"

    tree = run(chat, cascade_team, cascade_reward, script)
    assert local(Batch([tree]))[tree.calls[0]].reward == pytest.approx(reward)


@pytest.mark.parametrize("condense", [False, True])
def test_one_agents_context_grows_with_hits_or_their_summary(chat, condense):
    def script(prompt, rng):
        return "gist" if "State briefly" in prompt else searcher(prompt, 2)

    team = partial(searching_agent, condense=condense)
    (episode,) = run(chat, team, searched_reward, script).episodes
    _, second, last = episode.calls_of("agent")
    assert last.prompt[: len(second.prompt + second.reply.ids)] == second.prompt + second.reply.ids
    text = chat.vocabulary.decode(last.prompt)
    assert (text.count("gist"), text.count("about x")) == ((2, 0) if condense else (0, 2))
    assert episode.reward.outcome == 1
