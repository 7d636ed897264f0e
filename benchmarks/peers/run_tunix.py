"""Runs Tunix's GRPO on the workload in a JSON file, and prints the seconds of each step."""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from timing import time_calls
from transformers import AutoTokenizer
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

NAME_IN_CHECKPOINT = {
    "num_layers": "num_hidden_layers",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "weight_tying": "tie_word_embeddings",
}


def build_cluster(job: dict, mesh: jax.sharding.Mesh) -> RLCluster:
    """Returns Tunix's actor, reference and sampler for the job's model, in float32."""
    stored = json.loads((Path(job["model"]) / "config.json").read_text())
    sizes = {ours: stored[theirs] for ours, theirs in NAME_IN_CHECKPOINT.items()}
    shape = ModelConfig(head_dim=sizes["embed_dim"] // sizes["num_heads"], **sizes)

    def model() -> object:
        return create_model_from_safe_tensors(job["model"], shape, mesh, dtype=jax.numpy.float32)

    prompt_length = job["prompt_tokens"] + 1  # Its sampler puts a BOS first.
    rollout = RolloutConfig(
        temperature=1.0,
        max_prompt_length=prompt_length,
        max_tokens_to_generate=job["new_tokens"],
        kv_cache_size=prompt_length + job["new_tokens"],
        eos_tokens=[sizes["vocab_size"]],  # No such token exists, so no reply ends early.
    )
    adamw = optax.adamw(job["learning_rate"])
    training = RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), adamw),
        max_steps=job["steps"],
        eval_every_n_steps=job["steps"] + 1,
        mini_batch_size=job["questions"],
        rollout_micro_batch_size=job["questions"],
        train_micro_batch_size=job["micro_batch"],
    )
    meshes = {Role.ACTOR: mesh, Role.REFERENCE: mesh, Role.ROLLOUT: mesh}
    config = ClusterConfig(role_to_mesh=meshes, training_config=training, rollout_config=rollout)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    return RLCluster(actor=model(), reference=model(), tokenizer=tokenizer, cluster_config=config)


def main(job: dict) -> None:
    """Trains as the job says, and prints one JSON line."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    cluster = build_cluster(job, mesh)
    ticks = [time.perf_counter()]

    def lengths(completions: list[str], **unused: object) -> list[float]:
        # Tunix has no hook for the end of a step, but it asks for rewards once in each.
        ticks.append(time.perf_counter())
        return [float(len(text)) for text in completions]

    sampled = time_calls(cluster, "generate")
    grpo = GRPOConfig(num_generations=job["group"], num_iterations=1, beta=job["kl"])
    steps = np.reshape(job["prompts"], (job["steps"], job["questions"]))
    with jax.set_mesh(mesh):
        learner = GRPOLearner(cluster, algo_config=grpo, reward_fns=lengths)
        learner.train([{"prompts": prompts} for prompts in steps])
    print(json.dumps({"all_steps_s": np.diff(ticks).tolist(), "all_rollouts_s": sampled}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
