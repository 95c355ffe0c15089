"""ONNX Runtime with its telemetry off. No other module may import the library itself."""

import os

# Without this variable, importing the library sends telemetry to Microsoft and stores a machine identifier.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()  # on Windows the library ignores the variable

__all__ = ["onnxruntime"]
