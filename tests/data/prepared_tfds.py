"""Prepares a data set with tensorflow-datasets, for any test that reads or trains on one."""


def prepare_tfds(data_dir, splits):
    """Stores `{split: [Task, ...]}` in HotpotQA's columns, and returns the `tfds:` source.

    Set TFDS_DATA_DIR to `data_dir` to read it, and add `:SPLIT` to the source to pick a split.
    """
    import tensorflow_datasets as tfds

    text, sequence = tfds.features.Text, tfds.features.Sequence
    features = {
        "id": text(),
        "question": text(),
        "answers": sequence(text()),
        "context": sequence({"title": text(), "text": text()}),
        "supporting_facts": sequence({"title": text()}),
    }

    def example(task):
        return {
            "id": task.id,
            "question": task.question,
            "answers": list(task.answers),
            "context": [{"title": p.title, "text": p.text} for p in task.passages],
            "supporting_facts": [{"title": p.title} for p in task.evidence],
        }

    # Left unregistered, it can be read only from its files, as in another process.
    with tfds.core.registered.skip_registration():

        class PreparedQuestions(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    disable_shuffling=True,
                )

            def _split_generators(self, dl_manager):
                return {split: self._generate_examples(tasks) for split, tasks in splits.items()}

            def _generate_examples(self, tasks):
                yield from enumerate(map(example, tasks))

    PreparedQuestions(data_dir=data_dir, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return "tfds:prepared_questions"
