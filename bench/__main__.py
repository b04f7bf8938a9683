import argparse
import importlib
import os

FAMILIES = [
    "quantized",
    "quantized_conv",
    "quantized_operators",
    "quantized_models",
    "deform",
    "deform_models",
    "jagged",
    "random",
    "embedding",
    "torchrec_dropin",
    "model",
    "memory",
]

# What caps each peer like Bevel. ONNX Runtime has no such switch.
PEER_CAPS = {
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    },
    "avx512_bf16": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"},  # everything but AMX
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Prints Markdown tables.")
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="all of them by default")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--only", default="", help="run the cases whose label holds this text")
    parser.add_argument("--isa", choices=PEER_CAPS, help="cap Bevel and torch's engines")
    arguments = parser.parse_args()
    if arguments.isa:
        os.environ.update(PEER_CAPS[arguments.isa], BEVEL_ISA=arguments.isa)
    # NumPy only checks outputs here, and its threads would spin into the timings. It reads
    # this when it is imported.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from bench import machine

    for name in [arguments.family] if arguments.family else FAMILIES:
        family = importlib.import_module(f"bench.{name}")
        print(f"\n## {name}\n\n{machine.describe(family.PACKAGES)}")
        family.run(arguments.threads, arguments.only)


if __name__ == "__main__":
    main()
