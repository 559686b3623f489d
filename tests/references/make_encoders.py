"""Record what sentence-transformers and transformers make of the tiny encoders, into `encoders/`.

python make_encoders.py          needs sentence-transformers
python make_encoders.py real     the same, for the real models
python make_encoders.py onnx     afterwards; needs torch, transformers and onnx
"""

import json
import lzma
import sys
import tempfile
from io import BytesIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import encoders
import numpy as np
import torch
import transformers

EAGER = {"attn_implementation": "eager"}


def record(root):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    found = {"shapes": {}, "outputs": {}}
    for name, (kind, config, pooling) in encoders.MODELS.items():
        blank = getattr(transformers, kind)(transformers.AutoConfig.for_model(**config))
        found["shapes"][name] = {key: list(tensor.shape) for key, tensor in blank.named_parameters()}
        folder = str(encoders.write_model(root / name, name, found["shapes"][name]))
        if pooling:
            model = SentenceTransformer(folder, model_kwargs=EAGER)
            rows = model.encode(encoders.TEXTS, batch_size=1)
            if name == "bert":
                found["outputs"]["bert-query"] = model.encode(encoders.TEXTS, prompt_name="query").tolist()
                del model[2]
                found["outputs"]["bert-pooled"] = model.encode(encoders.TEXTS).tolist()
        elif name in encoders.RERANKERS:
            pairs = [(encoders.QUERY, text) for text in encoders.TEXTS]
            rows = CrossEncoder(folder, model_kwargs=EAGER).predict(pairs, batch_size=1)[:, None]
        else:
            classify = transformers.pipeline("text-classification", folder, top_k=None, model_kwargs=EAGER)
            limit = min(classify.tokenizer.model_max_length, config["max_position_embeddings"])
            labelled = [
                {x["label"]: x["score"] for x in own}
                for own in classify(encoders.TEXTS, truncation=True, max_length=limit)
            ]
            rows = torch.tensor([[own[label] for label in config["id2label"].values()] for own in labelled])
        found["outputs"][name] = rows.tolist()
    (encoders.REFERENCES / "recorded.json.xz").write_bytes(lzma.compress(json.dumps(found).encode()))


def record_real(_):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = encoders.real_texts()
    found = {}
    for name, task in encoders.REAL.items():
        if task == "embed":
            rows = SentenceTransformer(name).encode([*texts, encoders.REAL_QUERY], batch_size=1)
        elif task == "rerank":
            rows = CrossEncoder(name).predict([(encoders.REAL_QUERY, text) for text in texts], batch_size=1)[:, None]
        else:
            labelled = transformers.pipeline("text-classification", name, top_k=None)(texts, truncation=True)
            rows = [[x["score"] for x in sorted(own, key=lambda x: x["label"])] for own in labelled]
        found[name.rpartition("/")[2]] = np.array(rows, np.float32)
    np.savez_compressed(encoders.REFERENCES / "real.npz", **found)


class Exported(torch.nn.Module):
    def __init__(self, model, pools):
        super().__init__()
        self.model = model
        self.pools = pools

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        if not self.pools:
            return result
        mask = attention_mask.unsqueeze(-1).expand(result.size()).float()
        return torch.nn.functional.normalize((result * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


def export(root):
    for name in encoders.EXPORTED:
        source = name.removesuffix("-pooled")
        kind, config, pooling = encoders.MODELS[source]
        attention = "sdpa" if name in ("bert-reranker", "xlm-roberta") else "eager"
        model = getattr(transformers, kind).from_pretrained(
            encoders.write_model(root / name, source), attn_implementation=attention
        )
        inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if config["model_type"] == "bert" else [])]
        example = torch.full((2, 30), 7), torch.arange(30) < torch.tensor([[30], [20]]), torch.zeros(2, 30, dtype=int)
        output = "sentence_embedding" if name != source else "last_hidden_state" if pooling else "logits"
        torch.onnx.export(
            Exported(model, pools=name != source).eval(),
            tuple(x.long() for x in example[: len(inputs)]),
            file := BytesIO(),
            input_names=inputs,
            output_names=[output],
            dynamic_axes={key: {0: "batch", 1: "tokens"} for key in inputs},
            opset_version=14 if attention == "eager" else 18,
            dynamo=False,
        )
        (encoders.REFERENCES / f"{name}.onnx.xz").write_bytes(lzma.compress(file.getvalue()))


if __name__ == "__main__":
    encoders.REFERENCES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        {"": record, "real": record_real, "onnx": export}["".join(sys.argv[1:])](Path(scratch))
