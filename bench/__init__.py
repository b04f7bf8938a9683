"""Bevel beside its peers. Each family is a module with a ``FAMILY``: see ``bench.plan.Family``."""

import os

# ONNX Runtime, OpenVINO and NNCF report usage to their makers unless these are set on import.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
