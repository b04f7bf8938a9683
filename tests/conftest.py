import os

# ONNX Runtime, OpenVINO and NNCF report usage to their makers unless these are set on import.
# The processes that tests start inherit them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
