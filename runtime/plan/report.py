"""`report.json`: what may differ between equal builds, and so is not in the manifest. A run needs none of it."""

import msgspec
from msgspec import Struct

from precast.runtime.plan.json_text import format_json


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


class Report(Origin, frozen=True):
    """The whole of `report.json`. Its defaults claim nothing, so an empty report passes no gate."""

    name: str | None = None
    made_by_run: bool = False  # `run` compiled the plan, and so may replace it
    notes: tuple[str, ...] = ()
    quality: Quality | None = None
    fully_measured: bool = False  # on the whole built-in text, rather than on excerpts
    cache: dict[str, CacheCount] = {}
    seconds: float | None = None

    @property
    def full_kld(self) -> float | None:
        """The mean KL divergence on the whole built-in text, which is the only one that a budget is held against."""
        return self.quality.kld if self.quality and self.fully_measured else None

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
