"""How much of the returns on held-out tasks a run's critic explains. Their mean would score 0."""

import argparse
import json
from dataclasses import replace

from jaxagents.runs.folder import RunFolder
from jaxagents.training.model import Models
from jaxagents.training.restoring import start_weights
from jaxagents.training.setup import Setup
from jaxagents.training.trainer import Trainer


def explained(folder: RunFolder) -> float:
    """It takes one more step, which is never saved. The critic gives its values before that."""
    config, step = folder.config(), folder.step(None)
    setup, models = Setup(config), Models(folder.checked_models(config), config)
    trainer, corpus = (
        Trainer(setup, models, models.sampler()),
        setup.corpora.for_sets(setup.held_out),
    )
    trainer.rollout_config = replace(trainer.rollout_config, open_search=corpus.open)
    trainer.pipeline.step = step
    start = start_weights(folder, trainer, models)
    layouts = trainer.state_layouts().items()
    trainer.begin(
        start, states={name: folder.checkpoints.state(step, name, own) for name, own in layouts}
    )
    tasks = [task for data in setup.held_out for task in data.tasks]
    return trainer.take_step(tasks).metrics["critic/explained"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR")
    for name in parser.parse_args().folders:
        print(json.dumps({"run": name, "explained": explained(RunFolder(name))}), flush=True)
