import shutil

from precast.compiler import compile_model
from precast.compiler.cache.entries import cache_folder
from precast.targets.cpu.target import CpuTarget


def test_a_build_compiles_only_the_kernels_that_no_earlier_one_did(checkpoint, tiny_plan, tmp_path, monkeypatch):
    plan = tiny_plan("int4")
    shutil.copytree(cache_folder() / "objects", tmp_path / "cache/objects", ignore=shutil.ignore_patterns("*.*"))
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "cache"))
    written = []
    write = CpuTarget.kernel
    monkeypatch.setattr(CpuTarget, "kernel", lambda self, op, tokens: written.append(op) or write(self, op, tokens))
    compile_model(checkpoint, tmp_path / "same", quant="int4", evaluate=False)
    assert not written and (tmp_path / "same/plan.json").read_bytes() == (plan / "plan.json").read_bytes()
