"""Acting with a stored model on onnxruntime, and quantizing one, without torch."""
