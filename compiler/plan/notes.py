"""Tell the user where a plan will be larger or slower than its model suggests."""

from precast.compiler.lower.program import Program
from precast.compiler.progress import Progress
from precast.quantize.formats import GROUP
from precast.quantize.rotation import BLOCK
from precast.targets import ops


def note_slow_paths(program: Program, progress: Progress) -> None:
    """Note padded matrices, and matrices and MoE layers that have no kernel of their own."""
    matrices = {x: origin for x, origin in program.constants.items() if isinstance(x, ops.MatrixOperand)}
    sizes = {(x.inputs, BLOCK if x.format.is_rotated else GROUP) for x in matrices}
    if program.output_size == program.vocab_size:  # an encoder's labels and tables are of any size, and cost nothing
        sizes |= {(x.outputs, GROUP) for x in matrices}
    if odd := sorted({size for size, unit in sizes if size % unit}):
        progress.note(
            f"Matrix sizes {', '.join(map(str, odd))} are padded with zeros to a multiple of {GROUP} or {BLOCK}."
        )
    if computed := sum(not origin.initializers for origin in matrices.values()):
        progress.note(f"{computed} matrices are in a form that no kernel reads, so they are stored as float32.")
    used = {op.routing for op in program.calls if isinstance(op, ops.MoE)}
    if dense := sum(isinstance(op, ops.Route) and op.outputs[0] not in used for op in program.calls):
        progress.note(f"{dense} MoE layers are in a form that no kernel reads, so every expert runs for every token.")
