"""The domain `ai.onnx.ml`, in which scikit-learn and other classical models are written."""
