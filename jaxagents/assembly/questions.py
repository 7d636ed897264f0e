"""Finds every question that a run's weights have seen, and keeps them with the weights.

They come from the run's training data, from its warm start, and from the runs that its models
were started from.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.assembly.datasets import OF_THE_TEAM, read_datasets
from jaxagents.assembly.demonstrator import Demonstrator
from jaxagents.config.functions import IN_MEMORY, reference_to
from jaxagents.config.overrides import holds_function
from jaxagents.config.roles import model_names
from jaxagents.data.conversations import read_conversations
from jaxagents.data.seen import SeenQuestions
from jaxagents.data.tasks.chats import Chat
from jaxagents.runs.backups import intact
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.runs.migration import updated_questions
from jaxagents.runs.references import Reference
from jaxagents.support.files import write_text
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.text.prompts import Trimmable, as_messages
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

EXPORTED_FILE = "seen_questions.json"
"""An exported model has this file, for any run that starts from it."""

_UNKNOWN = SeenQuestions(complete=False)
_DEMO_WARM_STARTS = "jaxagents.demo.warm_starts."


def seen_at_the_start(config: ConfigDict) -> SeenQuestions:
    """Returns what the weights of a config's step 0 have seen."""
    return _seen_in_warm_start(config) | _seen_by_models(config)


def seen_by_run(folder: RunFolder, own_config: ConfigDict | None = None) -> SeenQuestions:
    """Returns what a stored run's weights have seen.

    If the folder lacks the list, or a part of it, that is worked out from the run's config. A warm
    start's function is run for this only if it comes from the user's `own_config`.
    """
    stored = _read(intact(folder.questions))
    if stored and stored.complete:
        return stored
    config = own_config or folder.config()
    seen = SeenQuestions(stored.questions, stored.sentences) if stored else SeenQuestions()
    sources = [_seen_in_warm_start, _seen_by_models]
    if not seen.questions:
        sources.append(_seen_in_training)
    if own_config is None and _runs_a_users_function(config):
        sources.remove(_seen_in_warm_start)
        seen |= _UNKNOWN
    for source in sources:
        try:
            seen |= source(config)
        except (UserError, OSError) as error:
            say(str(error))
            seen |= _UNKNOWN
    if not seen.complete:
        say(f"Some questions that {folder.location} was trained on are no longer known.")
    return seen


def write_seen(file: Path, seen: SeenQuestions) -> None:
    """Writes the digests of some questions as JSON."""
    lists = {"questions": sorted(seen.questions), "sentences": sorted(seen.sentences)}
    write_text(file, json.dumps(lists | {"complete": seen.complete}))


def _read(file: Path) -> SeenQuestions | None:
    with suppress(UserError, KeyError):
        stored = updated_questions(read_json(file))
        questions, sentences = frozenset(stored["questions"]), frozenset(stored["sentences"])
        return SeenQuestions(questions, sentences, stored["complete"])
    return None


def _seen_in_training(config: ConfigDict) -> SeenQuestions:
    # A team's own tasks come from its code, which may be another's and is not run here.
    if config.data.train == IN_MEMORY or OF_THE_TEAM in str(config.data.train):
        return _UNKNOWN
    sets = read_datasets(config.data.train, config)
    return SeenQuestions.of_tasks(task for data in sets for task in data.tasks)


def _seen_by_models(config: ConfigDict) -> SeenQuestions:
    seen = SeenQuestions()
    for name in dict.fromkeys(model_names(config).values()):
        if (model := Reference.of(name)).is_run():
            seen |= seen_by_run(RunFolder(model.run))
        elif model.step is not None:  # It was a run, which is gone.
            seen |= _UNKNOWN
        else:
            seen |= _read(Path(name).expanduser() / EXPORTED_FILE) or SeenQuestions()
    return seen


def _runs_a_users_function(config: ConfigDict) -> bool:
    """Says whether the warm start takes its examples from a function that is not a demo's.

    A demo's warm start invents new facts for each example, so it gives no answer away.
    """
    source = config.warm_start.source
    if not (config.warm_start.steps and holds_function("warm_start.source", source)):
        return False
    return not reference_to(source).startswith(_DEMO_WARM_STARTS)


def _seen_in_warm_start(config: ConfigDict) -> SeenQuestions:
    section = config.warm_start
    if _runs_a_users_function(config):
        return SeenQuestions.of_prompts(_demonstrated_prompts(config))
    if not section.steps or holds_function("warm_start.source", section.source):
        return SeenQuestions()
    if Reference(section.source, None, "").is_run():
        files = LoggedRun(Path(section.source).expanduser()).files("episodes").values()
        trees = (tree for file in files for tree in read_trees(file))
        return SeenQuestions.of_tasks(Task(tree["task"]["question"]) for tree in trees)
    chats = (conversation.messages for conversation in read_conversations(section.source))
    return SeenQuestions.of_prompts(text for chat in chats for text in _prompts_in(chat))


def _demonstrated_prompts(config: ConfigDict) -> Iterator[str]:
    demonstrator = Demonstrator(config)
    for step in range(1, config.warm_start.steps + 1):
        for demonstration in demonstrator.of_step(step):
            messages = []
            for speaker, parts in as_messages([demonstration.prompt]):
                texts = [part.text if isinstance(part, Trimmable) else str(part) for part in parts]
                messages.append({"role": speaker, "content": "".join(texts)})
                if speaker != "assistant":
                    yield from texts
            yield from _prompts_in(messages)


def _prompts_in(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yields each message to the model, and the transcript that a task file would make of all."""
    yield from (message["content"] for message in messages if message["role"] != "assistant")
    if sum(message["role"] == "user" for message in messages) > 1:
        yield Chat(list(map(dict, messages)), None).question
