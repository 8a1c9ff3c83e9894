"""The models of the half-precision benchmark, each with real inputs that no job is shown."""

from functools import partial

import numpy as np

from benchmarks.corpus_models import BATCH, CORPUS, TEXT, Entry, export

SENTENCES = [
    "The house is wonderful.",
    "Translate English to German: How old are you?",
    "Yes",
    "Summarize: The committee met on Tuesday, and after four hours it had agreed on nothing but the date "
    "of its next meeting, which several members then said that they could not attend.",
    "What is 17 * 23? Answer with a number, e.g. 391!",
    "Où est la gare, s'il vous plaît ?",
]


def sentences(repository, names):
    """Each alone, and all in one padded batch."""
    from transformers import AutoTokenizer

    tokenise = partial(AutoTokenizer.from_pretrained(repository), padding=True, return_tensors="np")
    batches = [tokenise(texts) for texts in (*([each] for each in SENTENCES), SENTENCES)]
    return [{name: batch[name] for name in names} for batch in batches]


def photographs():
    """Normalised as in training, from 0 to 1, and from 0 to 255."""
    from skimage import data, transform

    pictures = np.float32([transform.resize(each, (224, 224)) for each in (data.chelsea(), data.astronaut())])
    normalised = (pictures - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return [{"pixel_values": each.transpose(0, 3, 1, 2)} for each in (normalised, pictures, 255 * pictures)]


TOKENS = ("input_ids", "attention_mask")
MODELS = {
    **{
        f"{name}-{exporter}": Entry(partial(export, name, exporter == "dynamo"), dims, inputs)
        for name, dims, inputs in (
            ("t5-encoder", TEXT, partial(sentences, "google/flan-t5-small", TOKENS)),
            ("resnet18", BATCH, photographs),
        )
        for exporter in ("dynamo", "script")
    },
    "minilm": Entry(
        CORPUS["minilm"].make,
        CORPUS["minilm"].dims,
        partial(sentences, "sentence-transformers/all-MiniLM-L6-v2", (*TOKENS, "token_type_ids")),
    ),
}
