"""Act with the file of `edgeq export --format onnx`, without edgeq.

    policy = OnnxPolicy("pong.onnx")
    action = policy.act(image, previous_image=image)

For another runtime, replace the session and `run`.
"""

import json

import numpy as np
import onnxruntime

DTYPES = {"uint8": np.uint8, "int64": np.int64, "float": np.float32, "bool": bool}


class OnnxPolicy:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path)
        properties = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(text) for key, text in properties.items()}
        self.inputs = {
            each.name: np.zeros(each.shape, DTYPES[each.type.removeprefix("tensor(")[:-1]])
            for each in self.session.get_inputs()
        }
        self.reset()

    def reset(self) -> None:
        """Call this at the start of each episode."""
        self.is_first = True

    def act(self, image: np.ndarray, **others: np.ndarray | int) -> int:
        """Return an index into `metadata["actions"]`. `others` are the file's further inputs."""
        self.set_inputs({"image": image, "first": self.is_first, **others})
        self.outputs, self.is_first = self.run(), False
        self.set_inputs({name.removeprefix("next_"): x for name, x in self.outputs.items()})
        self.set_inputs({"previous_action": self.outputs["action"]})
        return int(self.outputs["action"][0])

    def set_inputs(self, values: dict) -> None:
        for name in values.keys() & self.inputs.keys():
            self.inputs[name][...] = values[name]

    def run(self) -> dict[str, np.ndarray]:
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, self.inputs), strict=True))
