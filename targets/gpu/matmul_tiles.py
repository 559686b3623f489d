"""Choose the tiles of a matmul: the largest that `Tiles` allows and that fit a block's shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from precast.quantize.rotation import BLOCK, count_blocks
from precast.runtime.errors import ModelError
from precast.targets import ops
from precast.targets.gpu.activations import INPUT_BYTES, element_of
from precast.targets.gpu.device import Vendor
from precast.targets.gpu.fragments import Element
from precast.targets.gpu.pipeline import CHUNK
from precast.targets.gpu.tiles import Tiles
from precast.targets.gpu.weights import RUN, staged_chunks

Matrices = Sequence[ops.MatrixOperand]
"""The matrices in one output's epilogue, which a block multiplies together."""


@dataclass(frozen=True)
class Tile:
    """A block's part of a matmul, and how its waves share that out."""

    tokens: int
    token_waves: int
    output_waves: int
    wave_panels: int  # which an output's matrices share, though each has at least one
    depth: int
    stages: int

    @property
    def waves(self) -> int:
        return self.token_waves * self.output_waves

    def own_panels(self, matrices: Matrices) -> int:
        """Return how many panels of each matrix a wave has."""
        return max(self.wave_panels // len(matrices), 1)

    def panels(self, matrices: Matrices) -> int:
        """Return how many panels of each matrix the block has."""
        return self.own_panels(matrices) * self.output_waves

    def row_chunks(self, element: Element, vendor: Vendor) -> int:
        """Return the stride of a stage's rows of activations."""
        size = INPUT_BYTES[element]
        return vendor.fragments.padded(self.depth * BLOCK * size, RUN * size) // CHUNK

    def shared_chunks(self, matrices: Matrices, vendor: Vendor) -> int:
        """Return the size of all the stages."""
        elements = {element_of(matrix.format, vendor) for matrix in matrices}
        activations = self.tokens * sum(self.row_chunks(element, vendor) for element in elements)
        weights = self.panels(matrices) * sum(sum(staged_chunks(matrix, self.depth).values()) for matrix in matrices)
        return self.stages * (activations + weights)


def tile_tokens(tiles: Tiles) -> list[int]:
    """Return the tokens in each tile of any matmul, from the smallest to the largest."""
    return [*tiles.decode_tokens, tiles.prefill_tokens]


def choose_tiles(outputs: Sequence[Matrices], vendor: Vendor, tiles: Tiles) -> list[Tile]:
    """Return a tile for each of `tile_tokens`."""
    blocks = count_blocks(outputs[0][0].inputs)
    depth = min(tiles.depth, blocks & -blocks)  # so that every stage is full
    stages = tiles.stages if vendor.copies else 1
    wanted = [Tile(tokens, 1, tiles.decode_waves, 1, depth, stages) for tokens in tiles.decode_tokens]
    # FP8 keeps each group's sums apart until they are scaled, so a wave has registers for only half as many.
    has_float8 = any(element_of(x.format, vendor) is Element.FLOAT8 for matrices in outputs for x in matrices)
    waves = tiles.prefill_token_waves * (2 if has_float8 else 1), tiles.prefill_output_waves
    wanted.append(Tile(tiles.prefill_tokens, *waves, tiles.prefill_panels, depth, stages))
    return [_fit(tile, outputs, vendor) for tile in wanted]


def _fit(largest: Tile, outputs: Sequence[Matrices], vendor: Vendor) -> Tile:
    for tile in _ever_smaller(largest):
        if all(tile.shared_chunks(matrices, vendor) * CHUNK <= vendor.shared_bytes for matrices in outputs):
            return tile
    raise ModelError("One expression combines more matmuls than fit a GPU's shared memory. Use a CPU target.")


def _ever_smaller(tile: Tile) -> Iterator[Tile]:
    """Give up depth first, then stages, then outputs, and last the asynchronous copies."""
    while tile.depth > 1:
        yield tile
        tile = replace(tile, depth=tile.depth // 2)
    for output_waves in range(tile.output_waves, 0, -1):
        if tile.output_waves % output_waves == 0:
            for stages in range(tile.stages, 1, -1) or [1]:
                yield replace(tile, output_waves=output_waves, stages=stages)
    yield replace(tile, output_waves=1, wave_panels=1, stages=1)
