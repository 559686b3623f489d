"""DistilBERT: BERT under other names, with no token types."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.description import read_activation
from precast.compiler.frontend.checkpoint.encoder import Bert, BertNames, read_heads, read_num_labels
from precast.compiler.graph.context import ContextLimits

ARCHITECTURES = {"distilbert": "DistilBertModel"}

NAMES = BertNames(
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
)


def describe(config: Config) -> Bert:
    config.ignore("tie_weights_", "sinusoidal_pos_embds")  # sinusoids are stored like learned positions
    positions = config.get("max_position_embeddings", 512)
    hidden_size = config.require("dim", int)
    return Bert(
        root="distilbert",
        vocab_size=config.require("vocab_size", int),
        context=ContextLimits(positions, positions),
        num_layers=config.require("n_layers", int),
        hidden_size=hidden_size,
        intermediate_size=config.require("hidden_dim", int),
        num_heads=read_heads(config, "n_heads", hidden_size),
        norm_eps=1e-12,
        activation=read_activation(config, "activation", "gelu"),
        num_token_types=0,
        num_labels=read_num_labels(config),
        names=NAMES,
        classifier=("pre_classifier", "Relu", "classifier"),
    )
