import time
from collections import Counter

import pytest

from jaxagents.data.mixing import TaskStream
from jaxagents.data.seen import SeenQuestions
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


def tasks(name, count):
    return [Task(name, id=f"{name}{index}") for index in range(count)]


def ids(stream, steps, size):
    return [task.id for step in steps for task in stream.batch(step, size)]


def test_each_epoch_holds_every_task_once_in_a_new_order():
    sets = [tasks("a", 13), tasks("b", 5), tasks("c", 3)]
    drawn = ids(TaskStream(sets, None, seed=0), range(21), 4)
    epochs = [tuple(drawn[start : start + 21]) for start in range(0, 84, 21)]
    assert all(sorted(epoch) == sorted(t.id for s in sets for t in s) for epoch in epochs)
    assert len(set(epochs)) == 4


def test_weights_set_the_mix_and_each_set_keeps_its_own_epochs():
    sets = [tasks("a", 50), tasks("n", 2), tasks("b", 3), tasks("c", 7), tasks("z", 2)]
    stream = TaskStream(sets, [0.1, 0, 0.6, 0.3, 0], seed=1)
    for step in range(20):
        assert Counter(t.question for t in stream.batch(step, 10)) == {"a": 1, "b": 6, "c": 3}
    of_c = [name for name in ids(stream, range(7), 10) if name[0] == "c"]
    assert [len(set(of_c[start : start + 7])) for start in (0, 7, 14)] == [7, 7, 7]


def test_a_batch_depends_only_on_the_arguments():
    sets = [tasks("a", 10), tasks("b", 7)]
    stream = TaskStream(sets, [1, 2], seed=3)
    unbroken = [stream.batch(step, 4) for step in range(12)]
    for step in (9, 2, 11):
        assert stream.batch(step, 4) == TaskStream(sets, [1, 2], 3).batch(step, 4) == unbroken[step]
    assert TaskStream(sets, [1, 2], seed=4).batch(0, 4) != unbroken[0]


def test_a_late_step_costs_no_more_than_the_first():
    stream = TaskStream([tasks("a", 1000), tasks("b", 3)], [2, 1], seed=0)
    began = time.process_time()
    assert len(stream.batch(10**9, 512)) == 512
    assert time.process_time() - began < 1


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(UserError, match=r"[Ww]eights"):
        TaskStream([tasks("a", 1), tasks("b", 1)], weights, seed=0)


def test_overlap_sees_through_spelling_but_not_through_maths():
    train = [Task("who wrote  Faust"), Task("What is 2+3?"), Task("Round 1.5")]
    evaluation = [Task("Who wrote 'Faust'?"), Task("What is 2-3?"), Task("Round 1, 5")]
    seen = SeenQuestions.of_tasks(train)
    assert [task for task in evaluation if task in seen] == evaluation[:1]
