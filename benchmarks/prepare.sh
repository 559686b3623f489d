#!/usr/bin/env bash
# Usage: prepare.sh FOLDER [MODEL [LLAMA_CPP]]
# Give each peer an environment of its own in FOLDER, and convert MODEL there for every engine.
# LLAMA_CPP is llama.cpp's source folder, with a -DGGML_NATIVE=ON build in its `build` folder.
set -euo pipefail
work=$1
model=${2:-HuggingFaceTB/SmolLM2-360M-Instruct}
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1

environment() {
  [ -d "$work/env-$1" ] || python3 -m venv "$work/env-$1"
  "$work/env-$1/bin/pip" install --quiet torch==2.13.0 "${@:2}"
}
environment openvino openvino-genai optimum-intel nncf
"$work/env-openvino/bin/pip" uninstall --quiet --yes torchvision
"$work/env-openvino/bin/opt_in_out" --opt_out
environment onnxruntime onnxruntime-genai onnx onnx-ir transformers sentencepiece

for quant in int4 int8; do
  precast compile "$model" --quant $quant -o "$work/precast-$quant"
  groups=$([ $quant = int8 ] || echo --group-size 64)
  "$work/env-openvino/bin/optimum-cli" export openvino -m "$model" --task text-generation-with-past \
    --weight-format $quant $groups "$work/openvino-$quant"
  "$work/env-onnxruntime/bin/python" -m onnxruntime_genai.models.builder -m "$model" -o "$work/onnxruntime-$quant" \
    -c "$work/downloads" -p $quant -e cpu --extra_options accuracy_level=4 prune_lm_head=true hf_token=false
done

[ -n "${3:-}" ] || exit 0
llama=$(realpath "$3")
cc -O2 "$(dirname "$0")/llama_driver.c" -I"$llama/include" -I"$llama/ggml/include" -o "$work/llama-driver" \
  -L"$llama/build/bin" -Wl,-rpath,"$llama/build/bin" -lllama
checkpoint=$(python -c 'import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "model*.safetensors"]))' "$model")
"$work/env-onnxruntime/bin/python" "$llama/convert_hf_to_gguf.py" "$checkpoint" --outtype f16 \
  --outfile "$work/llama-f16.gguf"
# The files that people download are made with an importance matrix.
"$llama/build/bin/llama-imatrix" -m "$work/llama-f16.gguf" -f "$(dirname "$0")/../compiler/evaluate/builtin.txt" \
  -c 512 --chunks 8 --no-ppl -o "$work/imatrix.gguf"
for name in int4-Q4_0 int4-Q4_K_M int4-IQ4_XS int8-Q8_0; do
  "$llama/build/bin/llama-quantize" --imatrix "$work/imatrix.gguf" "$work/llama-f16.gguf" "$work/llama-$name.gguf" \
    "${name#*-}"
done
