"""Other engines' conversions of a network, each with its own recommended settings."""

import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench import machine
from bench.harness import Values

Inputs = Mapping[str, Values]
Run = Callable[[Inputs], Values]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Engine:
    suffix: str  # of its converted file
    convert: Callable[[Path, Sequence[Inputs], Path], None]  # from an ONNX file and samples
    open: Callable[[Path, int], Run]  # with so many threads
    packages: Sequence[str]

    def why_absent(self) -> str:
        """Or nothing, if it can run."""
        missing = [package for package in self.packages if not machine.version(package)]
        return f"{missing[0]} is not installed" if missing else ""


def _to_onnxruntime(source: Path, samples: Sequence[Inputs], target: Path) -> None:
    from onnxruntime import quantization as q
    from onnxruntime.quantization.shape_inference import quant_pre_process

    if _is_transformer(source):
        q.quantize_dynamic(source, target, ["MatMul", "Gemm"], per_channel=True)
        return
    remaining = iter(samples)

    class Reader(q.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Inputs | None:
            return next(remaining, None)

    quant_pre_process(source, target, skip_symbolic_shape=True)
    q.quantize_static(
        target, target, Reader(), per_channel=True, activation_type=q.QuantType.QUInt8
    )


def _is_transformer(path: Path) -> bool:
    import onnx

    return sum(node.op_type == "Softmax" for node in onnx.load(path).graph.node) > 1


def open_onnxruntime(path: Path, threads: int) -> Run:
    from bench.onnx_peers import onnxruntime_session

    session = onnxruntime_session(path.read_bytes(), threads)
    names = [session.get_outputs()[0].name]
    return lambda inputs: session._sess.run(names, inputs, None)[0]


def _to_openvino(source: Path, samples: Sequence[Inputs], target: Path) -> None:
    import nncf
    import openvino

    from bench.onnx_peers import openvino_graph

    kind = nncf.ModelType.TRANSFORMER if _is_transformer(source) else None
    graph = nncf.quantize(
        openvino_graph(source.read_bytes()),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=kind,
    )
    openvino.save_model(graph, target, compress_to_fp16=False)


def _open_openvino(path: Path, threads: int) -> Run:
    from bench.onnx_peers import openvino_request

    request = openvino_request(path, threads)
    return lambda inputs: request.infer(dict(inputs), share_inputs=True, share_outputs=True)[0]


def _unpadded(inputs: Inputs) -> list[list[int]]:
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return [ids[mask > 0].tolist() for ids, mask in rows]


def _to_ctranslate2(_: Path, __: Sequence[Inputs], target: Path) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(MINILM).convert(str(target), quantization="int8")


def _open_ctranslate2(path: Path, threads: int) -> Run:
    import ctranslate2

    encoder = ctranslate2.Encoder(str(path), compute_type="int8", intra_threads=threads)
    return lambda inputs: np.array(encoder.forward_batch(_unpadded(inputs)).last_hidden_state)


def _to_llama_cpp(_: Path, __: Sequence[Inputs], target: Path) -> None:
    """A BERT in Q8_0, without a vocabulary, since it is given ids."""
    import gguf
    import transformers

    model = transformers.AutoModel.from_pretrained(MINILM)
    config, writer = model.config, gguf.GGUFWriter(target, "bert")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in model.state_dict().items():
        if name.startswith("pooler"):
            continue
        stored, values = names.get_name(name, (".weight", ".bias")), tensor.numpy()
        if name.startswith("encoder") and values.ndim == 2:
            writer.add_tensor(stored, gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(stored, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _open_llama_cpp(path: Path, threads: int) -> Run:
    import llama_cpp as llama
    from llama_cpp import _logger

    _logger.set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.embeddings, settings.pooling_type = True, llama.LLAMA_POOLING_TYPE_NONE
    settings.n_threads = settings.n_threads_batch = threads
    context = llama.llama_init_from_model(model, settings)
    width = llama.llama_model_n_embd(model)

    def run(inputs: Inputs) -> Values:
        # A text at a time, since in a batch its attention spans all the texts' tokens.
        hidden = np.zeros((*inputs["input_ids"].shape, width), np.float32)
        for row, ids in zip(hidden, _unpadded(inputs), strict=True):
            tokens: Any = (llama.llama_token * len(ids))(*ids)
            if llama.llama_encode(context, llama.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama_encode failed")
            result = llama.llama_get_embeddings(context)
            row[: len(ids)] = np.ctypeslib.as_array(result, (len(ids), width))
        return hidden

    return run


def _to_ncnn(source: Path, _: Sequence[Inputs], target: Path) -> None:
    import pnnx

    target.mkdir()
    shutil.copy(source, target / "model.onnx")
    command = [pnnx.EXEC_PATH, "model.onnx", "fp16=0"]
    subprocess.run(command, cwd=target, check=True, capture_output=True)


def _open_ncnn(path: Path, threads: int) -> Run:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    if net.load_param(str(path / "model.ncnn.param")) or net.load_model(
        str(path / "model.ncnn.bin")
    ):
        raise RuntimeError("it lacks an operator")

    def run(inputs: Inputs) -> Values:
        (images,) = inputs.values()
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(images[0]))
            return np.array(extractor.extract("out0")[1])[None]

    return run


ENGINES = {
    "ONNX Runtime": Engine(".ort.onnx", _to_onnxruntime, open_onnxruntime, ["onnxruntime"]),
    "OpenVINO": Engine(".nncf.xml", _to_openvino, _open_openvino, ["openvino", "nncf"]),
    "CTranslate2": Engine(".ct2", _to_ctranslate2, _open_ctranslate2, ["ctranslate2"]),
    "llama.cpp": Engine(".gguf", _to_llama_cpp, _open_llama_cpp, ["llama-cpp-python", "gguf"]),
    "ncnn, float32": Engine(".ncnn", _to_ncnn, _open_ncnn, ["ncnn", "pnnx"]),
}
