"""Tiny random encoders and decoders that embed, and what sentence-transformers makes of them.

`references/make_encoders.py` records each one's tensors and outputs, and exports some to ONNX.
"""

import functools
import json
import lzma
import string
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tiny

REFERENCES = Path(__file__).parents[1] / "references/encoders"
SIZES = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT = {"model_type": "bert", "vocab_size": 64, **SIZES, "max_position_embeddings": 160, "layer_norm_eps": 1e-3}
ROBERTA = {**BERT, "model_type": "roberta", "vocab_size": 259, "type_vocab_size": 1, "pad_token_id": 1}
DISTILBERT = {"model_type": "distilbert", "vocab_size": 64, "dim": 40, "hidden_dim": 56, "n_layers": 2, "n_heads": 4}
MODERNBERT = {
    "model_type": "modernbert",
    "vocab_size": 259,
    **SIZES,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 257),
    "max_position_embeddings": 600,
    "local_attention": 24,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 900.0,
    "local_rope_theta": 30.0,
}
DECODER = {**SIZES, "vocab_size": 259, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 600}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
LABELS = {"id2label": {"0": "sad", "1": "calm", "2": "glad"}}
PROMPTS = {"query": "ask: ", "document": "say: "}

# Each model's class, its config, and its pooling if it has sentence-transformers' files.
MODELS = {
    "bert": ("BertModel", BERT, "mean"),
    "bert-reranker": ("BertForSequenceClassification", BERT | ONE_LABEL, None),
    "distilbert": ("DistilBertForSequenceClassification", DISTILBERT | LABELS | {"max_position_embeddings": 160}, None),
    "roberta": ("RobertaForMaskedLM", ROBERTA, "cls"),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", ROBERTA | ONE_LABEL | {"model_type": "xlm-roberta"}, None),
    "modernbert": ("ModernBertModel", MODERNBERT, "max"),
    "modernbert-classifier": (
        "ModernBertForSequenceClassification",
        MODERNBERT
        | LABELS
        | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
        | {"classifier_pooling": "mean", "classifier_activation": "silu", "problem_type": "multi_label_classification"},
        None,
    ),
    "qwen3": ("Qwen3Model", DECODER | {"model_type": "qwen3"}, "lasttoken"),
    "mistral": ("MistralModel", DECODER | {"model_type": "mistral", "sliding_window": 20}, "mean"),
}
RERANKERS = ("bert-reranker", "xlm-roberta")
EXPORTED = ("bert", "bert-pooled", "bert-reranker", "distilbert", "xlm-roberta", "modernbert-classifier")

_WORDS = [
    "the",
    "Tide",
    "turns,",
    "and",
    "every",
    "boat",
    "in",
    "the",
    "harbour",
    "swings",
    "round",
    "on",
    "its",
    "rope;",
    "é",
    "🦜",
]
TEXTS = [" ".join((_WORDS * 20)[start : start + count]) for start, count in enumerate((1, 4, 15, 9, 0, 23, 200, 2))]
QUERY = "which way do the boats in the harbour swing when the tide turns, and why do they"
"""The last text but one is too long for every model. With the query, so are others for some."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REAL = {
    MINILM: "embed",
    "intfloat/e5-small-v2": "embed",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
}
REAL_QUERY = "Why does a prism split white light into colours?"


def real_texts():
    """Model-written sentences, some odd, and passages of Newton's, of which the last is too long for any model."""
    words = (Path(__file__).parents[2] / "benchmarks/data/opticks.txt").read_text(encoding="utf-8").split()
    return [
        "Glass bends blue light more than red, so a prism fans white light out into a spectrum.",
        "A rainbow forms when sunlight is refracted and reflected inside raindrops.",
        "The lamp in the hall is white and too bright.",
        "What a wonderful film: I left the cinema grinning.",
        "Dull, overlong and badly acted.",
        "Ein Prisma zerlegt weißes Licht in seine Farben.",
        "棱镜把白光分解成各种颜色。",
        "Призма разлагает белый свет в спектр 🌈",
        "  def area(r):\n\treturn 3.14 * r ** 2  ",
        "CAFÉ naïve ﬁ ½ [SEP] </s>",
        "",
        *(" ".join(words[start : start + count]) for start, count in ((300, 25), (900, 70), (1500, 160), (2000, 700))),
    ]


def write_model(folder, name, shapes=None):
    from safetensors.numpy import save_file

    kind, config, pooling = MODELS[name]
    folder.mkdir(parents=True)
    files = {"config.json": {**config, "architectures": [kind]}}
    if config["vocab_size"] == 64:  # as the oldest models come, with no tokenizer.json
        letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
        (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *",;:"]))
    else:
        definition = json.loads(tiny.tokenizer_files()["tokenizer.json"])
        frame = {"type": "RobertaProcessing", "cls": ["<s>", 256], "sep": ["</s>", 257]}
        files["tokenizer.json"] = {
            **definition,
            "post_processor": {**frame, "trim_offsets": True, "add_prefix_space": False},
        }
        files["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
        files["tokenizer_config.json"]["model_max_length"] = min(config["max_position_embeddings"] - 2, 560)
    if pooling:
        files |= _module_files(name, pooling)
    for path, content in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    if name == "bert":
        save_file(_weights({"linear.weight": (24, 40), "linear.bias": (24,)}), folder / "2_Dense/model.safetensors")
    save_file(
        _weights(recorded()["shapes"][name] if shapes is None else shapes),
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def _weights(shapes):
    """They take few values, so that the exported files pack small."""
    return {name: np.round(16 * tiny.random_tensor(name.lower(), shape)) / 16 for name, shape in shapes.items()}


def _module_files(name, pooling):
    kinds = ["Transformer", "Pooling", *{"bert": ["Dense", "Normalize"], "qwen3": ["Normalize"]}.get(name, [])]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    files = {"modules.json": modules, "1_Pooling/config.json": {"embedding_dimension": 40, "pooling_mode": pooling}}
    if name == "bert":
        files["1_Pooling/config.json"] = {"word_embedding_dimension": 40, "pooling_mode_mean_tokens": True}
        files["2_Dense/config.json"] = {"in_features": 40, "out_features": 24, "bias": True}
        files["sentence_bert_config.json"] = {"max_seq_length": 150, "do_lower_case": False}
        files["config_sentence_transformers.json"] = {"prompts": PROMPTS, "default_prompt_name": "document"}
    if name == "roberta":
        files["sentence_bert_config.json"] = {"max_seq_length": 158, "do_lower_case": True}
        files["config_sentence_transformers.json"] = {"truncate_dim": 30}
    return files


def write_exported(folder, name):
    """The model as another exporter wrote it, in the hub's layout."""
    write_model(folder, name.removesuffix("-pooled"))
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(lzma.decompress((REFERENCES / f"{name}.onnx.xz").read_bytes()))
    return folder


@functools.cache
def recorded():
    return json.loads(lzma.decompress((REFERENCES / "recorded.json.xz").read_bytes()))


def expected(name):
    """Embeddings or scores of `TEXTS`, truncated, with `QUERY` for a reranker."""
    return np.array(recorded()["outputs"][name])


def outputs(engine, texts=TEXTS, query=QUERY):
    """The same from a plan."""
    if engine.task == "embed":
        return engine.embed(texts, truncate=True)
    if engine.task == "classify":
        return np.array([found.scores for found in engine.classify(texts, truncate=True)])
    return np.array([[x.score] for x in sorted(engine.rerank(query, texts, truncate=True), key=lambda x: x.index)])


def plan_outputs(plan, **options):
    from precast.runtime import Engine

    with Engine(plan, **options) as engine:
        return outputs(engine)


def graph_outputs(path):
    """The same from ONNX Runtime on an exported graph, with the runtime's own preparation of the texts."""
    import msgspec
    import oracles  # noqa: F401  (turns ONNX Runtime's telemetry off)
    from onnxruntime import InferenceSession

    from precast.runtime.plan.tasks import Pooling
    from precast.runtime.pooler import Pooler, activate
    from precast.runtime.text.tokenizer import Tokenizer

    session = InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    task, pooling = msgspec.json.decode(metadata["precast.task"], type=tuple[str, Pooling])
    manifest = SimpleNamespace(pooling=pooling, output_size=session.get_outputs()[0].shape[-1], state=())
    core = SimpleNamespace(
        plan=SimpleNamespace(manifest=manifest, require_task=lambda _: None),
        tokenizer=Tokenizer({file.name: file.read_bytes() for file in path.parent.glob("*.json")}),
        max_context=int(metadata["max_context"]),
        check_tokens=lambda tokens, _: tokens,
    )
    pooler = Pooler(core, truncate=True)
    batch = pooler.rerank(QUERY, TEXTS, None) if task == "rerank" else pooler.classify(TEXTS)
    for row, request in zip(batch.rows, (x.request for x in batch.generations), strict=True):
        given = {"input_ids": request.tokens, "token_type_ids": request.token_types}
        given["position_ids"] = list(range(len(request.tokens)))
        feeds = {
            x.name: [given[x.name]] if x.name in given else np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
            for x in session.get_inputs()
        }
        row[:] = session.run(None, feeds)[0][0, 0]
    return activate(batch.rows, pooling)


def cosines(first, second):
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
