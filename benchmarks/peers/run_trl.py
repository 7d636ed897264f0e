"""Runs TRL's GRPO on the workload in a JSON file, and prints the seconds of each step."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl
from timing import time_calls


class StepClock(transformers.TrainerCallback):
    """Notes the time when training begins, and when each step ends."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def tick(self, *args: object, **kwargs: object) -> None:
        """Notes the time."""
        self.ticks.append(time.perf_counter())

    on_train_begin = on_step_end = tick


def lengths(completions: list[str], **unused: object) -> list[float]:
    """Rewards each reply with its length."""
    return [float(len(text)) for text in completions]


def main(job: dict, scratch: str) -> None:
    """Trains as the job says, and prints one JSON line."""
    sampling = {
        "num_generations": job["group"],
        "max_completion_length": job["new_tokens"],
        "generation_kwargs": {"min_new_tokens": job["new_tokens"]},
    }
    batching = {
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": job["questions"] * job["group"] // job["micro_batch"],
        "gradient_checkpointing": False,
    }
    in_float32 = {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": torch.float32}}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    learning = {"beta": job["kl"], "learning_rate": job["learning_rate"], "max_steps": job["steps"]}
    config = trl.GRPOConfig(scratch, **sampling, **batching, **in_float32, **quiet, **learning)
    prompts = datasets.Dataset.from_dict({"prompt": job["prompts"]})
    clock = StepClock()
    trainer = trl.GRPOTrainer(job["model"], lengths, config, prompts, callbacks=[clock])
    sampled = time_calls(trainer, "_generate")
    trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(clock.ticks)]
    print(json.dumps({"all_steps_s": seconds, "all_rollouts_s": sampled}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(json.loads(Path(sys.argv[1]).read_text()), folder)
