"""The host's work and bytes follow a tree's distinct text, however many turns repeat it."""

import json
import random

import pytest

from jaxagents.config.roles import Role
from jaxagents.distributed.wire import from_wire, to_wire
from jaxagents.rollout.branching import Fork
from jaxagents.runs.logs.records import tree_record
from jaxagents.text.chat import Chat
from jaxagents.text.prompts import trimmable
from jaxagents.text.vocabulary import Vocabulary
from tests.logs import prompt_of
from tests.scripted import roll


def page(seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgé東🙂", k=5)) for _ in range(40))


def chatting(chat, turns):
    async def team_function(team, task):
        messages = [{"role": "user", "content": task.question}]
        for _ in range(turns):
            reply = await team.ask("role", messages)
            messages.append({"role": "assistant", "content": reply})
            messages.append(
                {"role": "user", "content": trimmable(await team.use(page, reply.text))}
            )

    role = Role(max_prompt_tokens=10**6)
    (tree,), _ = roll(chat, team_function, Fork(2, "role", 1), default_role=role)
    return tree


def test_ten_times_the_turns_cost_ten_times_as_much(smollm, monkeypatch, tokenised):
    def costs(turns):
        vocabulary, read, decoded = Vocabulary(smollm), [], []
        encode, decode = vocabulary.encode, vocabulary.decode
        monkeypatch.setattr(vocabulary, "encode", lambda text: read.append(text) or encode(text))
        tokenised.clear()
        tree = chatting(Chat(vocabulary), turns)
        monkeypatch.setattr(vocabulary, "decode", lambda ids: decoded.append(ids) or decode(ids))
        log, sent = (
            json.dumps(tree_record(tree, {}, lambda _: vocabulary)),
            json.dumps(to_wire(tree)),
        )
        return [*(sum(map(len, some)) for some in (read, tokenised, decoded)), len(log), len(sent)]

    # A first turn has no page, and a second has one for both branches.
    for short, long in zip(costs(6), costs(46), strict=True):
        assert 5 < long / short < 12


@pytest.mark.parametrize("byte_for_byte", [True, False])
def test_the_log_and_the_wire_give_every_prompt_back(byte_for_byte, chat, smollm):
    chat = chat if byte_for_byte else Chat(Vocabulary(smollm))

    async def team_function(team, task):
        # These part inside a character, or repeat each other, or end early.
        for ending in ("東", "京", "🙂", "🙃", "🙃", "", "🙃" * 9, "🙃" * 9 + "🙂"):
            await team.ask("role", "🙂" * 5, ending)

    for role in (Role(), Role(chat=False)):
        (tree,), _ = roll(chat, team_function, Fork(2), default_role=role)
        logged = json.loads(json.dumps(tree_record(tree, {}, lambda _: chat.vocabulary)))
        assert [prompt_of(logged, call) for call in logged["calls"]] == [
            chat.vocabulary.tokenizer.decode(call.prompt) for call in tree.calls
        ]
        received = from_wire(json.loads(json.dumps(to_wire(tree))), tree.task)
        assert [call.prompt for call in received.calls] == [call.prompt for call in tree.calls]


def test_a_tool_use_before_a_fork_is_logged_once(chat):
    logged = tree_record(chatting(chat, 2), {}, lambda _: chat.vocabulary)
    assert [episode["tools"] for episode in logged["episodes"]] == [[0, 1], [0, 2]]
    assert [use["result"] for use in logged["tools"]] == [page(c["reply"]) for c in logged["calls"]]
