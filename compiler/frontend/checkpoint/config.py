"""A checkpoint's `config.json`, read so that nothing which changes the arithmetic is overlooked."""

import re
from typing import Any, TypeVar

from precast.compiler.graph.context import MAX_POSITIONS
from precast.runtime.errors import ModelError

Value = TypeVar("Value", int, float, bool, str, dict[str, Any], list[Any])

ARITHMETIC: dict[str, tuple[Any, ...]] = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "kv_sharing_modes": (),
    "layer_types": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_kv_shared_layers": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
    "use_sliding_window": (False,),
}
"""Fields known to change what some model computes, with the values besides null at which they change nothing."""

LIMITS = {
    **dict.fromkeys(("max_position_embeddings", "n_positions", "context_length"), MAX_POSITIONS),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "block_count"), 1 << 12),
    **dict.fromkeys(("num_attention_heads", "n_head", "attention.head_count"), 1 << 12),
    **dict.fromkeys(("head_dim", "global_head_dim", "attention.key_length"), 1 << 12),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 1 << 12),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "expert_count"), 1 << 14),
    **dict.fromkeys(("hidden_size", "hidden_size_per_layer_input", "n_embd", "embedding_length"), 1 << 20),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner"), 1 << 22),
    **dict.fromkeys(("expert_intermediate_size", "feed_forward_length", "expert_feed_forward_length"), 1 << 22),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"), 1 << 10),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 1 << 9),
    **dict.fromkeys(("linear_conv_kernel_dim", "conv_L_cache", "mamba_d_conv"), 1 << 6),
    "vocab_size": 1 << 24,
}
"""The largest of each size, by its names in config.json and in GGUF. They are checked before anything is allocated."""
LARGEST: dict[type, float] = {int: 2**63 - 1, float: 3e38}  # of any other number

DESCRIPTIVE = re.compile(
    r"_name_or_path|architectures|chunk_size_feed_forward|(torch_)?dtype|id2label|label2id|initializer_range"
    r"|is_llama_config|output_\w+|pretraining_tp|problem_type|return_dict|task_specific_params|transformers.js_config"
    r"|use_cache|\w+_token_(id|index)|\w+_version|\w*dropout(_prob)?|\w+_pdrop|_num_labels|summary_\w+|auto_map"
    r"|router_aux_loss_coef|router_jitter_noise"
)


class Config:
    """Gives typed access to a config's fields, and remembers which were read."""

    def __init__(self, fields: dict[str, Any], where: str = "config.json") -> None:
        self._fields = dict(fields)
        self._where = where
        self._read: set[str] = set()
        self._sections: list[Config] = []

    def assume(self, **defaults: Any) -> None:
        """Set a family's defaults for the fields that are absent. A null stays null."""
        self._read.update(defaults.keys() - self._fields.keys())
        self._fields = defaults | self._fields

    def ignore(self, *names: str) -> None:
        """Accept these fields, which change nothing in this family."""
        self._read.update(names)

    def alias(self, **other_names: str) -> None:
        """Let a field that is set under another name win over the field itself."""
        self._read.update(other_names.values())
        given = {name: self._fields.get(other) for name, other in other_names.items()}
        self._fields |= {name: value for name, value in given.items() if value is not None}

    def unset_zeros(self, *names: str) -> None:
        """Treat these fields as absent where they are zero."""
        self._fields |= {name: None for name in names if self._fields.get(name) == 0}

    def section(self, name: str) -> "Config":
        """Return a config within this one, whose unread fields count as this one's."""
        self._sections.append(Config(self.require(name, dict), f"{self._where}'s {name}"))
        return self._sections[-1]

    def optional(self, name: str, kind: type[Value]) -> Value | None:
        """Return a field, or None if it is absent or null. Numbers must be positive."""
        self._read.add(name)
        value: Any = self._fields.get(name)
        largest = LIMITS.get(name, LARGEST.get(kind))
        if largest and type(value) in (int, float) and value > largest:
            raise ModelError(f"In {self._where}, {name} is {value}, and Precast takes at most {largest:,}. Correct it.")
        if kind is float and type(value) is int and value > 0:
            value = float(value)
        out_of_range = isinstance(value, int | float) and kind is not bool and not value > 0
        if value is not None and (out_of_range or type(value) is not kind):
            expected = f"a positive {kind.__name__}" if kind in (int, float) else f"a {kind.__name__}"
            raise ModelError(f"In {self._where}, {name} is {value!r} and should be {expected}. Correct it.")
        return value

    def get(self, name: str, default: Value) -> Value:
        """Return a field of the default's type, or the default."""
        value = self.optional(name, type(default))
        return default if value is None else value

    def require(self, name: str, kind: type[Value]) -> Value:
        """Return a field that has no default."""
        if (value := self.optional(name, kind)) is None:
            raise ModelError(f"{self._where} has no {name}. Add it, or download the model again.")
        return value

    def count(self, name: str, default: int) -> int:
        """Return a whole number that may be zero."""
        self._read.add(name)
        return 0 if self._fields.get(name) == 0 else self.get(name, default)

    def for_each_layer(self, name: str, num_layers: int) -> list[int]:
        """Return a size that is given either once for all layers, or as a list."""
        if not isinstance(sizes := self._fields.get(name), list):
            return [self.require(name, int)] * num_layers
        self._read.add(name)
        if len(sizes) != num_layers or not all(type(size) is int and size >= 0 for size in sizes):
            raise self.unsupported(name, f"it should have a whole number for each of the {num_layers} layers")
        return sizes

    def group_size(self, default: int | None) -> int | None:
        """Return a quantization scheme's `group_size`, where -1 stands for a whole row and becomes None."""
        return None if self._fields.get("group_size") == -1 else self.optional("group_size", int) or default

    def unsupported(self, name: str, advice: str = "Precast does not implement that") -> ModelError:
        """Return the error for a value of this field that Precast does not implement."""
        shown = repr(self._fields.get(name))
        shown = shown if len(shown) < 80 else f"{shown[:76]} ..."
        return ModelError(f"{self._where} sets {name} to {shown}: {advice}. See docs/models.md for what is supported.")

    def unread(self) -> list[str]:
        """Return the fields that are set, that nothing has read, and that are not known to be harmless."""
        return [name for section in self._sections for name in section.unread()] + [
            name
            for name, value in self._fields.items()
            if name not in self._read
            and not DESCRIPTIVE.fullmatch(name)
            and value not in (None, *ARITHMETIC.get(name, ()))
        ]

    def refuse_unimplemented(self) -> None:
        """Refuse an unread field that changes the arithmetic. Call this once the family has read its fields."""
        for section in self._sections:
            section.refuse_unimplemented()
        for name in self.unread():
            if name in ARITHMETIC:
                raise self.unsupported(name)
