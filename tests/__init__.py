# It turns off ONNX Runtime's telemetry, so it must be imported before that is.
import trtsub  # noqa: F401
