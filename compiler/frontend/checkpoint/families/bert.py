"""BERT, which MiniLM, E5, BGE and GTE also are."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.description import read_activation
from precast.compiler.frontend.checkpoint.encoder import Bert, read_heads, read_num_labels
from precast.compiler.graph.context import ContextLimits

ARCHITECTURES = {"bert": "BertModel"}


def describe(config: Config) -> Bert:
    config.ignore("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers")
    config.ignore("pooler_size_per_head", "pooler_type")  # left over from TensorFlow, like those above
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise config.unsupported("position_embedding_type", "only absolute positions are implemented")
    positions = config.get("max_position_embeddings", 512)
    hidden_size = config.require("hidden_size", int)
    return Bert(
        root="bert",
        vocab_size=config.require("vocab_size", int),
        context=ContextLimits(positions, positions),
        num_layers=config.require("num_hidden_layers", int),
        hidden_size=hidden_size,
        intermediate_size=config.require("intermediate_size", int),
        num_heads=read_heads(config, "num_attention_heads", hidden_size),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        activation=read_activation(config, "hidden_act", "gelu"),
        num_token_types=config.get("type_vocab_size", 2),
        num_labels=read_num_labels(config),
        classifier=("{root}pooler.dense", "Tanh", "classifier"),
    )
