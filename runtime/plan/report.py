"""`report.json`: what may differ between equal builds, and so is not in the manifest. A run needs none of it."""

import msgspec
from msgspec import Struct

from precast.runtime.plan.json_text import format_json

COMPARABLE_TEXT = "Newton's Opticks"
"""The `text` of a figure that can be compared with those in the manual."""


class Quality(Struct, frozen=True):
    """How far a plan's logits are from the reference's. Divergences are in nats."""

    kld: float
    kld_p99: float
    kld_by_position: dict[str, float]
    top_token_agreement: float
    perplexity: float
    reference_perplexity: float
    tokens: int
    text: str
    target: str | None  # None if no target could run, so that the quantized graph stood in for the plan
    reference_is_quantized: bool


class PooledQuality(Struct, frozen=True, kw_only=True):
    """How far the rows of a plan that does not generate are from the reference's."""

    cosine: float | None = None  # an embedder's mean, like the next its lowest
    lowest_cosine: float | None = None
    agreement: float | None = None  # the share of texts with the same label, or of two documents with the same order
    largest_score_error: float | None = None
    texts: int
    tokens: int
    text: str
    target: str | None
    reference_is_quantized: bool


class CacheCount(Struct, frozen=True):
    """How many of one stage's results came from the build cache, and how many did not."""

    reused: int = 0
    built: int = 0


class Origin(Struct, frozen=True):
    """Where a model was found."""

    source: str | None = None  # an absolute path or a hub name
    requested_revision: str | None = None
    revision: str | None = None  # the hub's commit
    base: "Origin | None" = None  # of an adapter whose model is elsewhere
    lora: str | None = None  # the absolute path of an adapter that `--lora` merged into it


class Report(Origin, frozen=True):
    """The whole of `report.json`. Its defaults claim nothing, so an empty report passes no gate."""

    name: str | None = None
    made_by_run: bool = False  # `run` compiled the plan, and so may replace it
    notes: tuple[str, ...] = ()
    quality: Quality | None = None
    pooled_quality: PooledQuality | None = None  # in its place, for a plan that does not generate
    fully_measured: bool = False  # on the whole built-in text, rather than quickly
    cache: dict[str, CacheCount] = {}
    seconds: float | None = None

    @property
    def full_kld(self) -> float | None:
        """The mean KL divergence on the whole built-in text, which is the only one that a budget is held against."""
        return self.quality.kld if self.quality and self.fully_measured else None

    @property
    def loss(self) -> Quality | PooledQuality | None:
        """Whichever figures the plan's task has, if they were measured."""
        return self.quality or self.pooled_quality

    def with_loss(self, loss: Quality | PooledQuality | None) -> "Report":
        """Return this report with other figures."""
        quality, pooled = (None, loss) if isinstance(loss, PooledQuality) else (loss, None)
        return msgspec.structs.replace(self, quality=quality, pooled_quality=pooled)

    def with_origin(self, origin: Origin) -> "Report":
        """Return this report for the same model, found elsewhere."""
        return msgspec.structs.replace(self, **msgspec.structs.asdict(origin))

    def encode(self) -> bytes:
        """Return the content of the file."""
        return format_json(self, indent=1) + b"\n"

    @classmethod
    def decode(cls, content: bytes) -> "Report":
        """Read the file's content. A damaged report reads as an empty one."""
        try:
            return msgspec.json.decode(content, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return cls()
