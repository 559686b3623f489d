import pytest

from precast.cli.loss_words import explain_loss, suggest
from precast.runtime.plan.report import COMPARABLE_TEXT


def quality(kld, top=0.9, text=COMPARABLE_TEXT, quantized=False):
    return {"kld": kld, "top_token_agreement": top, "text": text, "reference_is_quantized": quantized}


@pytest.mark.parametrize(
    ("figures", "phrases"),
    [
        (quality(0, top=1), ["always the model's", "unlikely to notice", "as good as an 8-bit"]),
        (quality(0.05, top=0.88), ["1 time in 8", "as good as a 4-bit"]),
        (quality(3, top=0), ["seldom", "garbled"]),
        (quality(0.05, text="the built-in text"), ["not comparable"]),
        (quality(0.001, quantized=True), ["on top of"]),
    ],
)
def test_a_loss_is_put_in_words(figures, phrases):
    assert all(phrase in " ".join(explain_loss(figures)) for phrase in phrases)


def test_only_what_could_help_is_suggested():
    plain = {"quant": "int4", "kv_dtype": "fp16"}
    assert "add --calibrate" in suggest(quality(0.05), plain)[0]
    assert suggest(quality(0.05), plain | {"calibrate": True}) == ["To lose less, use --quant int5."]
    assert "raise --max-size-mib" in suggest(quality(0.05), plain | {"quant": "auto"})[0]
    assert suggest(quality(0.05), {"quant": "none", "kv_dtype": "int4"}) == ["To lose less, leave out --kv-dtype."]
    assert not suggest(quality(0.01), plain) and not suggest(quality(0.05, quantized=True), plain)
    assert not suggest(quality(0.05), plain | {"quant": "auto", "max_kld": 0.06})
