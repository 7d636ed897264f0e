"""How much of the returns on held-out tasks a run's critic explains. Their mean would score 0."""

import argparse
import json
from dataclasses import replace
from functools import partial

from jaxagents.run.checkpoints import START
from jaxagents.run.datasets import Corpora, read_datasets
from jaxagents.run.folder import RunFolder
from jaxagents.run.method import Method
from jaxagents.run.models import Model
from jaxagents.run.players import Players
from jaxagents.run.trainer import Trainer


def explained(folder: RunFolder) -> float:
    """It takes one more step, which is never saved. The critic gives its values before that."""
    config, step = folder.config(), folder.step(None)
    model, held_out = Model(folder.model, config), read_datasets(config.data.eval, config)
    setting = Players(config).setting(model.chat, training=True)
    setting = replace(setting, open_search=Corpora(config).for_sets(held_out).open)
    trainer = Trainer(config, model, Method(config), setting)
    start = folder.checkpoints.weights(0, START, model.layout(model.start_dtype))
    trainer.begin(start, restore=partial(folder.checkpoints.state, step))
    tasks = [task for data in held_out for task in data.tasks]
    return trainer.step(step + 1, tasks).metrics["critic/explained"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR")
    for name in parser.parse_args().folders:
        print(json.dumps({"run": name, "explained": explained(RunFolder(name))}), flush=True)
