"""The packed update against transformers on torch, with one sequence for each call."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxagents.backends.cpu.backend import Cpu
from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.sharding import make_mesh
from jaxagents.models.tree_attention import BlockwiseAttention
from tests.checkpoints import END, VOCAB, load, reference_model, write_checkpoint
from tests.scripted import call


def random_targets(seed, count=24):
    """Calls that go on from earlier ones, share part of a prompt, or repeat a sibling exactly."""
    rng, calls = np.random.default_rng(seed), []

    def some(low, high):
        return rng.choice([5, 6, 7, END], rng.integers(low, high)).tolist()

    for n in range(count):
        earlier = calls[rng.integers(n)] if n else call(prompt=some(3, 12))
        context = (*earlier.prompt, *earlier.reply.ids)
        prompt = (*context[: rng.integers(0, min(len(context), 36) + 1)], *some(1, 12))
        ids, allowed = some(1, 9), ()
        if n % 5 == 3:
            allowed = tuple((t,) if i % 2 else (t, 9, 11) for i, t in enumerate(ids))
        fresh = call(prompt=prompt, ids=ids, allowed=allowed, temperature=rng.choice([0.5, 1.0]))
        calls.append(replace(earlier) if n % 4 == 1 else fresh)
    return [
        Target(one, rng.normal(size=len(one.reply.ids) if n % 2 else ()), *rng.random(4) / count)
        for n, one in enumerate(calls)
    ]


def plain_gradient(folder, targets, scratch):
    import torch

    policy, anchor = reference_model(folder), reference_model(folder).requires_grad_(False)
    scalars = [tensor for name, tensor in anchor.named_buffers() if name.endswith("layer_scalar")]
    for tensor in [*anchor.parameters(), *scalars]:
        tensor *= 1.02

    def log_probs(model, one):
        logits = model(torch.tensor([one.prompt + one.reply.ids])).logits[0, len(one.prompt) - 1 :]
        for index in loss_positions(one):
            allowed = list(one.allowed[index] if one.allowed else range(VOCAB))
            row = (logits[index, allowed] / one.temperature).log_softmax(-1)
            yield index, row[allowed.index(one.reply.ids[index])], -(row.exp() * row).sum()

    loss = 0
    for target in targets:
        advantages = np.broadcast_to(target.advantage, len(target.call.reply.ids))
        rows = zip(log_probs(policy, target.call), log_probs(anchor, target.call), strict=True)
        for (index, mine, entropy), (_, theirs, _) in rows:
            loss = loss - target.policy_weight * advantages[index] * (mine - mine.detach()).exp()
            loss = loss + target.kl_weight * ((theirs - mine).exp() - 1 - (theirs - mine))
            loss = loss - target.entropy_weight * entropy - target.imitation_weight * mine
    loss.backward()
    for tensor in policy.parameters():
        tensor.data = tensor.grad
    for name, tensor in policy.named_buffers():
        if name.endswith("layer_scalar"):  # It is stored, and not trained.
            tensor.zero_()
    policy.save_pretrained(scratch / "plain")
    return loss.item(), load_file(scratch / "plain/model.safetensors")


def assert_matches_plain(folder, scratch, targets, mesh, buckets, **settings):
    mesh = make_mesh(*mesh)
    arch, params = load(folder, mesh)
    settings.setdefault("attention", BlockwiseAttention(16))
    passes = PassSettings(arch, VOCAB, logit_rows=16, **settings)
    learner = Learner(passes, Optimizer(), mesh, buckets, Cpu().stream(mesh))
    batch = learner.prepare(targets, learner.scorer(jax.tree.map(lambda x: x * 1.02, params)))
    grads, losses = learner.gradient(params, batch)
    save_weights(grads, arch, scratch)
    ours = load_file(scratch / "model.safetensors")
    loss, plain = plain_gradient(folder, targets, scratch)
    assert float(sum(losses)) == pytest.approx(loss, rel=1e-4)
    assert ours.keys() == plain.keys()
    for name, expected in plain.items():
        assert np.linalg.norm(ours[name] - expected) <= 1e-4 * np.linalg.norm(expected), name
    return [trie for prepared in batch for trie in prepared.tries]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 4, 1), (2, 1, 2)])
@pytest.mark.long
def test_split_tries_give_the_plain_gradient(checkpoint, tmp_path, seed, mesh):
    tries = assert_matches_plain(checkpoint, tmp_path, random_targets(seed), mesh, [64])
    assert len(tries) > 2


@pytest.mark.parametrize("mesh", [(8, 1, 1), (1, 8, 1), (2, 2, 2)])
@pytest.mark.long
def test_eight_devices_give_the_plain_gradient(checkpoint, tmp_path, mesh):
    assert_matches_plain(checkpoint, tmp_path, random_targets(3), mesh, [64])


@pytest.mark.parametrize(("family", "remat"), [("qwen3", "full"), ("smollm2", "none")])
def test_one_whole_trie_gives_the_plain_gradient(tmp_path, family, remat):
    folder, targets = write_checkpoint(tmp_path / "model", family), random_targets(4)
    (trie,) = assert_matches_plain(folder, tmp_path, targets, (1, 1, 1), [384], remat=remat)
    assert len(trie.tokens) < 0.7 * sum(len(t.call.prompt + t.call.reply.ids) for t in targets)


@pytest.mark.parametrize(("rows", "mesh"), [(5, (1, 4, 1)), (1, (8, 1, 1))])
def test_fewer_rows_than_fill_the_devices(checkpoint, tmp_path, rows, mesh):
    targets = [
        Target(call(prompt=range(n, n + 50), ids=[n, 9]), 1.0, 0.1, 0.1, 0.1, 0.1)
        for n in range(rows)
    ]
    assert len(assert_matches_plain(checkpoint, tmp_path, targets, mesh, [64])) == rows


def test_an_end_id_is_attended_in_a_prompt_and_trained_in_a_reply(checkpoint, tmp_path):
    targets = [Target(call(prompt=[5, END, 0, 6], ids=[7, END]), 1.0, 0.1, 0.1, 0.1, 0.1)]
    (trie,) = assert_matches_plain(checkpoint, tmp_path, targets, (1, 1, 1), [64])
    assert len(trie.rows) == 2


def test_fsdp_divides_the_state_that_a_device_holds(checkpoint):
    def bytes_on_one_device(*shape):
        mesh = make_mesh(*shape)
        arch, params = load(checkpoint, mesh)
        learner = Learner(PassSettings(arch, VOCAB), Optimizer(), mesh, [64])
        return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(learner.init(params)))

    assert 7.5 < bytes_on_one_device(8, 1, 1) / bytes_on_one_device(1, 8, 1) <= 8
