"""Measure how far a plan's predictions are from the unquantized model's."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from precast.cli import arguments, display
from precast.cli.loss_words import explain_loss


def command(
    plan: arguments.Plan,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="By default, built-in prose, code and several languages.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="What to compare with; by default the plan's source.")
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    import msgspec

    from precast.compiler.evaluate.evaluator import evaluate_plan
    from precast.compiler.evaluate.texts import Text
    from precast.compiler.progress import Progress

    sample = Text.read(text) if text else Text.builtin()
    quality = evaluate_plan(Path(plan), sample, model, Progress(visible=True))
    (display.print_json if as_json else print_quality)(msgspec.to_builtins(quality))


def print_quality(quality: dict[str, Any]) -> None:
    """Print the fields of a `Quality` or a `PooledQuality` as a table."""
    measured = f"{quality['target'] or 'the quantized graph'} on {quality['tokens']:,} tokens, {quality['text']}"
    figures = _logit_figures(quality) if "kld" in quality else [("Loss", describe_pooled(quality))]
    display.print_table([("Measured", measured), *figures, *(("Note", caveat) for caveat in caveats(quality))])


def describe_pooled(quality: dict[str, Any]) -> str:
    """Return the figures of a `PooledQuality` in a line."""
    if quality["cosine"] is not None:
        return f"cosine {quality['cosine']:.6f} mean, {quality['lowest_cosine']:.6f} lowest"
    return f"agreement {quality['agreement']:.1%}, scores within {quality['largest_score_error']:.2g}"


def _logit_figures(quality: dict[str, Any]) -> list[tuple[str, str]]:
    bands = ", ".join(f"{kld:.3g} at {band}" for band, kld in quality["kld_by_position"].items())
    return [
        ("KLD", f"{quality['kld']:.3g} mean, {quality['kld_p99']:.3g} at the 99th percentile"),
        ("By position", bands),
        ("Same top token", f"{quality['top_token_agreement']:.1%}"),
        ("Perplexity", f"{quality['perplexity']:.3f}, against the model's {quality['reference_perplexity']:.3f}"),
        ("In words", explain_loss(quality)[0]),
    ]


def caveats(quality: dict[str, Any]) -> list[str]:
    """Return a sentence for each kind of loss that the figures leave out."""
    said = []
    if quality["target"] is None:
        said.append("No target could run, so this is the quantized graph's loss, without the kernels' own rounding.")
    if quality["reference_is_quantized"]:
        said.append("The model came quantized, and that loss is not counted. Give the original to `eval --model`.")
    return said
