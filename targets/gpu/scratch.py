"""Have `step` take its scratch memory as an argument, and allocate nothing.

A captured graph needs addresses that never change, and TVM's wheel cannot allocate on ROCm at all.
"""

from collections.abc import Callable

import tvm
from tvm import relax

from precast.runtime.errors import ModelError
from precast.targets.codegen.passes import calls

CREATE_VIEW = "runtime.TVMTensorCreateView"


def pass_in_scratch(record: Callable[[list[int]], None]) -> tvm.transform.Pass:
    """Return a pass, to run after memory planning, that makes `step` take its storage as a last argument.

    The pass calls `record` with the size in bytes of each tensor in that argument.
    """

    def rewrite(module: tvm.IRModule, _: object) -> tvm.IRModule:
        step = module["step"]
        bindings = [binding for block in step.body.blocks for binding in block.bindings]
        if any(calls(binding, "relax.builtin.alloc_tensor") for binding in bindings):
            raise ModelError("An operator of this graph needs memory that cannot be planned. Use a CPU target.")
        storages = [binding for binding in bindings if calls(binding, "relax.memory.alloc_storage")]
        sizes = [int(binding.value.args[0].values[0]) for binding in storages]
        scratch = relax.Var("scratch", relax.TupleType([relax.TensorType((size,), "uint8") for size in sizes]))
        tensors = {
            binding.var: relax.Var("bytes", kind) for binding, kind in zip(storages, scratch.ty.fields, strict=True)
        }
        rewritten = [
            relax.VarBinding(tensor, relax.TupleGetItem(scratch, i)) for i, tensor in enumerate(tensors.values())
        ]
        for binding in bindings:
            if calls(binding, "relax.memory.alloc_tensor"):
                storage, offset, shape, dtype = binding.value.args[:4]
                view = relax.Call(
                    relax.ExternFunc(CREATE_VIEW), [tensors[storage], shape, dtype, offset], None, [binding.var.ty]
                )
                rewritten.append(relax.VarBinding(binding.var, view))
            elif binding.var not in tensors:
                rewritten.append(binding)
        body = relax.SeqExpr([relax.BindingBlock(rewritten)], step.body.body)
        builder = relax.BlockBuilder(module)
        function = relax.Function([*step.params, scratch], body, step.ret_ty, is_pure=False, attrs=step.attrs)
        builder.update_func(module.get_global_var("step"), builder.normalize(function))
        record(sizes)
        return builder.get()

    return tvm.transform.module_pass(rewrite, opt_level=0, name="PassInScratch")
