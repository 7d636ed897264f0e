import numpy as np
import pytest

from jaxagents.credit.groups import outcome
from jaxagents.credit.rules import Batch, Credit
from jaxagents.credit.table import loss_table
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.models.sharding import make_mesh
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Task, Tree
from tests.checkpoints import VOCAB, load
from tests.scripted import call, tree_of_outcomes


def table(trees, credits, average="call", kl=0.0, drop_flat=False):
    kls = {one.role: kl for one in credits}
    return loss_table(trees, credits, average=average, kl=kls, entropy=0, drop_flat=drop_flat)


def mean_of(targets):
    return sum(t.policy_weight * t.advantage * len(t.call.reply.ids) for t in targets)


@pytest.mark.parametrize(("average", "expected"), [("token", 1.75), ("call", 2.5)])
@pytest.mark.parametrize(("mesh", "bucket"), [((1, 1, 1), 32), ((1, 1, 1), 16), ((2, 2, 1), 16)])
@pytest.mark.long
def test_the_average_survives_any_packing_and_mesh(checkpoint, average, expected, mesh, bucket):
    short, long = call(prompt=[1] * 12, ids=[2]), call(prompt=[3] * 12, ids=[2, 2, 2])
    trees = [Tree(Task("q"), [Episode(calls=[short, long])])]
    targets = table(trees, {short: Credit(-4), long: Credit(-1)}, average)
    arch, params = load(checkpoint, make_mesh(*mesh))
    learner = Learner(PassSettings(arch, VOCAB), Optimizer(), make_mesh(*mesh), [bucket])
    _, stats = learner.update(learner.init(params), learner.minibatches(targets, params), 0.0)
    assert stats.loss == pytest.approx(expected)


def test_averages_by_episode_and_by_role():
    a, b, c, d = call("x", ids=[1] * 5), call("x"), call("y", ids=[1, 1]), call("x")
    trees = [Tree(Task("q"), [Episode(calls=[a]), Episode(calls=[b, c, d])])]
    credits = {a: Credit(12), b: Credit(1), c: Credit(3), d: Credit(2)}
    assert mean_of(table(trees, credits, "episode")) == pytest.approx((12 + 2) / 2)
    assert mean_of(table(trees, credits, "role")) == pytest.approx((5 + 3) / 2)


def test_flat_groups_count_in_the_divisor_unless_they_are_dropped():
    trees = [tree_of_outcomes([1, 0]), tree_of_outcomes([1, 1])]
    credits = outcome(Batch(trees))
    assert [t.policy_weight for t in table(trees, credits)] == [0.25] * 2
    assert [t.kl_weight for t in table(trees, credits, kl=2.0)] == [0.5] * 4
    assert [t.policy_weight for t in table(trees, credits, kl=2.0, drop_flat=True)] == [0.5] * 2


@pytest.mark.parametrize("average", ["token", "call", "episode", "role"])
def test_a_batch_of_flat_groups_has_no_rows(average):
    trees = [tree_of_outcomes([0.35] * 8)]
    assert table(trees, outcome(Batch(trees)), average, kl=0.1, drop_flat=True) == []


@pytest.mark.parametrize("advantage", [np.nan, [1.0, 2.0]])
def test_a_bad_advantage_is_refused(advantage):
    tree = tree_of_outcomes([1])
    with pytest.raises(UserError, match="finite number"):
        table([tree], {tree.calls[0]: Credit(advantage)})
