from types import SimpleNamespace

import jax
import pytest

from jaxagents.backends import choice


@pytest.mark.parametrize(
    ("listed", "platforms", "warnings"),
    [("GPU 0: Tesla T4", None, 1), ("GPU 0: Tesla T4", "cpu", 0), ("No devices found", None, 0)],
)
def test_the_cpu_beside_a_gpu_is_warned_of_once_unless_it_was_chosen(
    listed, platforms, warnings, tmp_path, monkeypatch, capsys
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    jax.devices()  # The devices are settled before the choice is taken back.
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platforms)
    choice._warn_of_an_idle_gpu.cache_clear()
    try:
        choice.local_backend()
        choice.local_backend()
    finally:
        jax.config.update("jax_platforms", before)
    assert capsys.readouterr().err.count("JAX runs on the CPU") == warnings


@pytest.mark.parametrize("chosen", [False, True], ids=["ours", "the user's"])
@pytest.mark.parametrize(
    ("platform", "shared", "keeps"),
    [("gpu", True, True), ("gpu", False, False), ("cpu", True, False)],
)
def test_several_hosts_keep_programs_only_in_a_folder_that_they_share(
    platform, shared, keeps, chosen, monkeypatch
):
    settings = {"jax_compilation_cache_dir": "/theirs" if chosen else None}
    settings["jax_enable_compilation_cache"] = True
    config = SimpleNamespace(values=settings, update=settings.__setitem__)
    job = SimpleNamespace(config=config, process_count=lambda: 2, default_backend=lambda: platform)
    monkeypatch.setattr(choice, "jax", job)
    monkeypatch.setattr(choice.hosts, "see_one_folder", lambda folder: shared)
    choice.keep_compiled_programs.__wrapped__()
    folder = settings["jax_compilation_cache_dir"]
    assert bool(settings["jax_enable_compilation_cache"] and folder) == keeps
    assert (folder == "/theirs") == chosen
