"""Meshes on mock clusters, whose devices come in no helpful order."""

import random
from dataclasses import dataclass

import pytest

from jaxagents import UserError
from jaxagents.models import sharding


@dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int
    platform: str = "mock"
    device_kind: str = "mock"


def gpu_nodes(hosts):
    """Each node counts as a slice."""
    return [Device(n, n // 8, n // 8) for n in range(8 * hosts)]


def tpu_pod(width, height, depth=1):
    """Ids run along the torus, and a host holds a 2 x 2 square of it."""
    places = [(x, y, z) for z in range(depth) for y in range(height) for x in range(width)]
    hosts = list(dict.fromkeys((x // 2, y // 2, z) for x, y, z in places))
    return [Device(n, hosts.index((x // 2, y // 2, z)), 0) for n, (x, y, z) in enumerate(places)]


CLUSTERS = {
    "2 x 8 GPUs": (gpu_nodes(2), 8),
    "v6e-16": (tpu_pod(4, 4), 4),
    "v5e-64": (tpu_pod(8, 8), 4),
    "v5p-128": (tpu_pod(4, 4, 4), 4),
}


@pytest.mark.parametrize("name", CLUSTERS)
def test_each_tensor_group_is_inside_one_host(name, monkeypatch):
    devices, per_host = CLUSTERS[name]
    devices = random.Random(0).sample(devices, len(devices))
    monkeypatch.setattr(sharding.jax, "process_count", lambda: len(devices) // per_host)
    monkeypatch.setattr(sharding.jax, "process_index", lambda: 1)
    for data, tensor in [(1, 1), (1, 2), (2, per_host)]:
        mesh = sharding.make_mesh(data, -1, tensor, devices)
        assert set(mesh.devices.flat) == set(devices)
        for group in mesh.devices.reshape(-1, tensor):
            assert len({device.process_index for device in group}) == 1
        samplers = [device for own in sharding.replica_meshes(mesh) for device in own.devices.flat]
        assert set(samplers) == {device for device in devices if device.process_index == 1}
    learner, sampler = sharding.make_meshes(1, -1, 2, per_host, devices)
    assert {device.process_index for device in sampler.devices.flat} == {
        len(devices) // per_host - 1
    }
    assert {*learner.devices.flat} ^ {*sampler.devices.flat} == set(devices)
    with pytest.raises(UserError, match="whole hosts"):
        sharding.make_meshes(1, -1, 1, 2, devices)
    with pytest.raises(UserError, match=r"mesh\.tensor must divide"):
        sharding.replica_meshes(sharding.make_mesh(1, -1, 2 * per_host, devices))
