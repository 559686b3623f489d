"""RoBERTa and XLM-R: BERT with positions that start after the padding token's id, and another classifier."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.encoder import Bert
from precast.compiler.frontend.checkpoint.families import bert
from precast.compiler.graph.context import ContextLimits

ARCHITECTURES = {"roberta": "RobertaModel", "xlm-roberta": "XLMRobertaModel"}


def describe(config: Config) -> Bert:
    model = bert.describe(config)
    first_position = config.count("pad_token_id", 1) + 1
    if (positions := model.context.longest - first_position) < 1:
        raise config.unsupported("pad_token_id", "positions start after it, so none would be left")
    return replace(
        model,
        root="roberta",
        context=ContextLimits(positions, positions),
        first_position=first_position,
        classifier=("classifier.dense", "Tanh", "classifier.out_proj"),
    )
