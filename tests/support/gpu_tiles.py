"""The settings of the tiles that the GPU check sweeps."""

from dataclasses import replace


def tile_settings(target):
    """The target as it is, and with each of some changes to its tiles."""
    blocks = target.tiles.blocks
    changes = {
        "default": {},
        "fewer blocks": {"blocks": blocks // 2, "attention_split_pages": 32},
        "more blocks": {"blocks": blocks * 2, "attention_split_pages": 4},
        "shallow stages": {"depth": 1, "stages": 6, "attention_pages": 1, "attention_stages": 4},
        "two stages": {"depth": 2, "stages": 2, "attention_pages": 4, "attention_stages": 2},
        "more waves": {
            "decode_tokens": (16, 32, 64),
            "decode_waves": 2,
            "prefill_output_waves": 4,
            "prefill_panels": 1,
        },
    }
    if target.vendor.fragments.lanes * 8 > target.vendor.max_threads or target.tiles.prefill_token_waves > 2:
        del changes["more waves"]["prefill_output_waves"]  # a block could not have that many
    return {name: replace(target, tiles=replace(target.tiles, **change)) for name, change in changes.items()}
