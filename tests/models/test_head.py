import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.models.buckets import pad_sets
from jaxagents.models.head import log_prob_and_entropy, policy_logits


def distribution(hidden, head, token, temperature=1.0, allowed=(), vocab=None):
    scale, sets = jnp.array([temperature]), pad_sets([allowed], 1)
    logits = policy_logits(hidden[None], head, scale, sets, vocab or len(head))
    return [float(x[0]) for x in log_prob_and_entropy(logits, jnp.array([token]))]


def from_logits(logits, token, **options):
    return distribution(jnp.ones(1), jnp.array(logits, jnp.float32)[:, None], token, **options)


def test_head_rows_beyond_the_tokenizer_are_excluded():
    for token in range(6):
        log_prob, entropy = from_logits([0, 0, 0, 0, 0, 0, 50, 50], token, vocab=6)
        assert (log_prob, entropy) == pytest.approx((-1.791759, 1.791759), abs=1e-6)


def test_temperature_divides_the_logits():
    assert from_logits([2, 1, 0], 0, temperature=0.5)[0] == pytest.approx(-0.142932, abs=1e-6)


def test_the_head_accumulates_in_float32():
    head = jnp.array([[20, 0], [20, 0.0625]], jnp.bfloat16)
    log_prob, _ = distribution(jnp.ones(2, jnp.bfloat16), head, 1)
    assert log_prob == pytest.approx(-0.662385, abs=1e-6)


def test_a_choice_is_renormalised_over_its_allowed_tokens():
    log_prob, _ = from_logits([9, 1, 0, 9], 1, allowed=(1, 2))
    assert log_prob == pytest.approx(np.log(np.e / (np.e + 1)), abs=1e-6)
