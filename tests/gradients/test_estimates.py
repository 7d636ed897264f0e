import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxagents.gradients.estimates import Gradients, pace, signal_and_alignment
from jaxagents.gradients.sketches import NUMBERS_FOR_A_TENSOR, sketch

SIZE = 200
REFERENCE = np.eye(SIZE)[0]


def drawn(rng, mean, batches):
    """Gradients whose noise has 8 times the squared norm of the reference's mean."""
    gradients = mean + 0.2 * rng.standard_normal((batches, SIZE))
    return Gradients(gradients, (gradients**2).sum(1), np.full(batches, 500))


def estimates(mean, batches=48):
    rng = np.random.default_rng(0)
    rows = [
        signal_and_alignment(drawn(rng, mean, batches), drawn(rng, REFERENCE, batches))
        for _ in range(100)
    ]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("cosine", [0.6, -0.6])
def test_estimates_are_centred_on_the_truth_and_their_errors_are_their_spread(cosine):
    found = estimates(cosine * REFERENCE + 0.8 * np.eye(SIZE)[1])
    exact = {"alignment": cosine, "signal": np.sign(cosine) * 0.36 / (1 + 8) * 1000 / 500}
    for name, value in exact.items():
        assert abs(found[name].mean() - value) < 0.3 * found[name].std()
        assert found[f"{name}_se"].mean() == pytest.approx(found[name].std(), rel=0.25)


def test_noise_does_not_pass_for_signal():
    found = estimates(0 * REFERENCE)
    assert not found["arm_is_clear"].any()
    assert np.abs(found["alignment"]).max() < 0.3
    assert np.abs(found["signal"]).max() < 0.003


def test_updates_of_four_times_the_tokens_halve_the_pace():
    assert pace(0.09, 0.012, 1000) == pytest.approx({"pace": 0.3, "pace_se": 0.02})
    assert pace(-0.09, 0.012, 4000) == pytest.approx({"pace": -0.15, "pace_se": 0.01})
    assert pace(0, 0, 1000) == {"pace": 0, "pace_se": 0}


def test_sketches_keep_products_and_are_the_same_on_a_mesh():
    rng = np.random.default_rng(0)
    shapes = {"large": (4, 256, 512), "small": (64,)}
    first = {name: rng.standard_normal(shape, np.float32) + 1 for name, shape in shapes.items()}
    second = {name: rng.standard_normal(x.shape, np.float32) + x for name, x in first.items()}
    key = jax.random.key(0)
    (ours, squared_norm), (theirs, _) = sketch(first, key), sketch(second, key)
    assert len(ours) <= NUMBERS_FOR_A_TENSOR + 64
    assert ours @ theirs == pytest.approx(
        sum((first[n] * second[n]).sum() for n in shapes), rel=0.1
    )
    assert squared_norm == pytest.approx(sum((x**2).sum() for x in first.values()), rel=1e-4)

    mesh = jax.make_mesh((8,), ("fsdp",), (jax.sharding.AxisType.Auto,))
    first["large"] = jax.device_put(
        first["large"], NamedSharding(mesh, PartitionSpec(None, "fsdp"))
    )
    np.testing.assert_allclose(sketch(first, key)[0], ours, atol=1e-3)
    assert "all-gather" not in sketch.lower(first, key).compile().as_text()
