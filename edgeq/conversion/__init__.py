"""Export from torch to ONNX: the policy, int8 and training-step graphs."""
