"""Splits MuSiQue's or 2Wiki's questions into the single hops that their authors built them from.

python examples/single_hops.py musique.jsonl.gz > musique_hops.jsonl
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from jaxagents.data.reading import read_tasks
from jaxagents.types.tree import Task


def single_hops(tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
    """Yields a record for each hop. No subject is asked about twice, so splits share none."""
    asked = set()
    for task in tasks:
        paragraphs = [{"title": p.title, "text": p.text} for p in task.passages]
        for subject, question, answer in hops_of(task):
            if subject not in asked:
                asked.add(subject)
                yield {"question": question, "answer": answer, "paragraphs": paragraphs}


def hops_of(task: Task) -> Iterator[tuple[str, str, str]]:
    """Yields the subject, the question and the answer of each hop that a task was built from."""
    for subject, relation, answer in task.gold.get("evidences", ()):
        yield subject, worded(subject, relation), answer
    hops = task.gold.get("question_decomposition", ())
    for hop in hops:
        # `#2` stands for the second hop's answer.
        text = re.sub(r"#(\d)\b", lambda n: hops[int(n[1]) - 1]["answer"], hop["question"])
        subject, _, relation = text.partition(" >> ")
        question = worded(subject, relation) if relation else text
        yield task.passages[hop["paragraph_support_idx"]].text, question, hop["answer"]


def worded(subject: str, relation: str) -> str:
    """Returns a question that asks for this relation of the subject."""
    if relation.startswith("located in the "):
        return f"In what {relation.removeprefix('located in the ')} is {subject}?"
    if relation.split()[-1] in ("after", "at", "by", "of", "to", "with"):
        return f"{subject} {relation} what?"
    return f"What is the {relation} of {subject}?"


if __name__ == "__main__":
    for hop in single_hops(read_tasks(sys.argv[1])):
        print(json.dumps(hop))
