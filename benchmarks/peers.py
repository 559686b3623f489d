"""The other engines' models in a folder that `prepare.sh` filled, and the commands that drive them."""

from dataclasses import dataclass
from pathlib import Path

ENGINES = {"openvino": "OpenVINO GenAI", "onnxruntime": "ONNX Runtime GenAI", "llama": "llama.cpp"}
DRIVERS = Path(__file__).with_name("drivers.py")
WEIGHT_FILES = ("openvino_model.bin", "model.onnx.data")


@dataclass(frozen=True)
class Peer:
    """One engine's model, at a path such as `openvino-int4` or `llama-int4-Q4_K_M.gguf`."""

    engine: str
    path: Path

    @property
    def name(self) -> str:
        return f"{ENGINES[self.engine]} {self.path.stem.split('-')[-1]}"

    @property
    def size(self) -> int:
        """The bytes of the file that holds its weights."""
        files = [self.path, *(self.path / name for name in WEIGHT_FILES)]
        return next(file for file in files if file.is_file()).stat().st_size

    def command(self, threads: int) -> list[str | Path]:
        """Return the command of `llama_driver.c`, or of `drivers.py` under the engine's own Python."""
        work = self.path.parent
        if self.engine == "llama":
            return [work / "llama-driver", self.path, str(threads)]
        return [work / f"env-{self.engine}/bin/python", DRIVERS, self.engine, self.path, str(threads)]


def find_peers(work: Path, quant: str = "int[48]") -> list[Peer]:
    """Return the models in a folder that are compared with Precast's `quant`."""
    return [Peer(engine, path) for engine in ENGINES for path in sorted(work.glob(f"{engine}-{quant}*"))]
