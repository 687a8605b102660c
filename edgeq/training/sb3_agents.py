"""Stable-Baselines3's DQN and PPO, from an object or from a `.zip`, without importing that package.

A `.zip` holds pickles, so only its JSON and its tensors are read, and the network is rebuilt here.
"""

import hashlib
import io
import json
import math
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import BoundedZip, check_integrity, translate_corruption_errors
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.units import MIB

_MAX_BYTES = 1024 * MIB  # unpacked
_MAX_OBSERVATION_SIZE = 2**24
_POLICY_MODULES = ("stable_baselines3.dqn.policies", "stable_baselines3.common.policies")
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{x}" for x in ("NatureCNN", "FlattenExtractor")
]
_ACTIVATIONS = {
    f"torch.nn.modules.activation.{each.__name__}": each()
    for each in (nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU, nn.GELU, nn.SiLU)
}
_NATURE_STRIDES = {"0": 4, "2": 2, "4": 1}  # by the index of the layer
_OBJECT_FIX = "if you trust it, load it in Python and pass the object to edgeq.distill"
_DAGGER_FIX = "pass it as the expert of edgeq.imitate('dagger')"

_Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Sb3Agent:
    """The networks of an agent that observes uint8 images.

    Attributes:
        observation_space: Its frame stack.
        action_space: A Discrete or a Box.
        discount: Its `gamma`.
        is_dqn: Whether its outputs are action values.
        identity: A checksum of its weights.
        forward: `evaluate` on tensors.
    """

    observation_space: spaces.Box
    action_space: spaces.Space[Any]
    discount: float
    is_dqn: bool
    identity: str
    forward: _Forward

    def evaluate(self, observations: Array) -> tuple[Array, Array]:
        """Return the (batch, outputs) action values, logits or means, and (batch,) state values."""
        with torch.no_grad():
            outputs, values = self.forward(torch.from_numpy(observations))
        return outputs.cpu().numpy(), values.cpu().numpy()

    def predict(self, observation: Array, deterministic: bool = True) -> tuple[Array, None]:
        """Return the best action for one `observation` or a batch, as Stable-Baselines3 does."""
        outputs, _ = self.evaluate(observation.reshape(-1, *self.observation_space.shape))
        actions = outputs if isinstance(self.action_space, spaces.Box) else outputs.argmax(axis=1)
        return actions[0] if observation.shape == self.observation_space.shape else actions, None


def wrap_sb3_model(model: Any) -> Sb3Agent:
    """Return the Stable-Baselines3 `model` as an agent. Raises `EdgeqError` for another kind."""
    policy, name = getattr(model, "policy", None), type(model).__name__
    is_dqn = hasattr(policy, "q_net")
    if (
        policy is None
        or hasattr(policy, "lstm_actor")
        or not (is_dqn or hasattr(policy, "value_net"))
    ):
        raise EdgeqError(
            f"a teacher is a model's path, or a Stable-Baselines3 DQN or PPO, not a {name}; "
            + _DAGGER_FIX
        )
    observation_space, action_space = model.observation_space, model.action_space
    _check_spaces(
        f"this {name}",
        f"{type(observation_space).__name__} of {observation_space.dtype}",
        observation_space.shape,
        type(action_space).__name__,
    )
    require(not policy.squash_output, f"this {name} has squash_output; {_DAGGER_FIX}")
    policy.set_training_mode(False)

    def forward(observations: Tensor) -> tuple[Tensor, Tensor]:
        observations = observations.to(policy.device)
        if is_dqn:
            q_values = policy.q_net(observations)
            return q_values, q_values.amax(dim=1)
        distribution = policy.get_distribution(observations).distribution
        outputs = distribution.mean if isinstance(action_space, spaces.Box) else distribution.logits
        return outputs, policy.predict_values(observations)[:, 0]

    identity = _compute_checksum(policy.state_dict())
    return Sb3Agent(observation_space, action_space, model.gamma, is_dqn, identity, forward)


def read_sb3_file(path: Path) -> Sb3Agent:
    """Read the agent that Stable-Baselines3 saved at `path`, without unpickling any object.

    Raises:
        EdgeqError: The file is missing or corrupt, or its network is not a standard one.
    """
    require(path.is_file(), f"{path} is not a file; name the .zip that the agent was saved as")
    with translate_corruption_errors(path, "name the .zip of a Stable-Baselines3 DQN or PPO"):
        with BoundedZip(path, _MAX_BYTES) as archive:
            data, content = json.loads(archive.read("data")), archive.read("policy.pth")
        module = data["policy_class"]["__module__"]
        require(module in _POLICY_MODULES, f"{path} has a policy from {module!r}; {_OBJECT_FIX}")
        is_dqn = module == _POLICY_MODULES[0]
        observation_space, action_space, output_count = _read_spaces(data, path)
        try:
            weights = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("policy.pth holds more than tensors") from None
        forward = _rebuild_network(weights, data.get("policy_kwargs", {}), is_dqn, path)
        discount, identity = float(data["gamma"]), _compute_checksum(weights)
        agent = Sb3Agent(observation_space, action_space, discount, is_dqn, identity, forward)
        outputs, values = agent.evaluate(np.zeros((1, *observation_space.shape), np.uint8))
        check_integrity(outputs.shape == (1, output_count), "it does not fit its actions")
        check_integrity(np.isfinite(outputs + values).all(), "its weights are not finite")
    return agent


def _check_spaces(name: str, observation: str, shape: Any, action: str) -> None:
    require(
        observation == "Box of uint8" and 2 <= len(shape) <= 4,
        f"{name} observes a {observation.partition(' ')[0] if shape is None else observation}"
        f"{f' of shape {tuple(shape)}' if shape else ''}, and not uint8 images; {_DAGGER_FIX}",
    )
    require(action in ("Discrete", "Box"), f"{name} has {action} actions; {_DAGGER_FIX}")


def _get_class_name(text: str) -> str:
    """The JSON has a class as its `repr`."""
    return text.removeprefix("<class '").removesuffix("'>")


def _read_spaces(data: Mapping[str, Any], path: Path) -> tuple[spaces.Box, spaces.Space[Any], int]:
    """Return the two spaces, without a Box's action limits, and the network's output count."""
    observations, actions = data["observation_space"], data["action_space"]
    observation_type, action_type = (
        _get_class_name(each[":type:"]).rpartition(".")[2] for each in (observations, actions)
    )
    shape = observations.get("_shape")
    _check_spaces(str(path), f"{observation_type} of {observations['dtype']}", shape, action_type)
    action_shape = (int(actions["n"]),) if action_type == "Discrete" else tuple(actions["_shape"])
    for each in (shape, action_shape):
        check_integrity(min(each) > 0 and math.prod(each) <= _MAX_OBSERVATION_SIZE, "a bad space")
    output_count, observation_space = math.prod(action_shape), spaces.Box(0, 255, shape, np.uint8)
    if action_type == "Discrete":
        return observation_space, spaces.Discrete(output_count), output_count
    return observation_space, spaces.Box(-np.inf, np.inf, action_shape), output_count


def _rebuild_network(
    weights: Mapping[str, Tensor], options: Mapping[str, Any], is_dqn: bool, path: Path
) -> _Forward:
    """Return the function that a policy with the `policy_kwargs` in `options` computes."""
    extractor = _get_class_name(options.get("features_extractor_class", _EXTRACTORS[0]))
    default_activation = str(nn.ReLU if is_dqn else nn.Tanh)
    activation_name = _get_class_name(options.get("activation_fn", default_activation))
    for name, known in ((extractor, _EXTRACTORS), (activation_name, _ACTIVATIONS)):
        require(name in known, f"{path} uses the class {name!r}; {_OBJECT_FIX}")
    require(not options.get("squash_output"), f"{path} has squash_output; {_DAGGER_FIX}")
    activation, divisor = (
        _ACTIVATIONS[activation_name],
        255 if options.get("normalize_images", True) else 1,
    )

    def get_parameters(layer: str) -> tuple[Tensor, Tensor]:
        return weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    def list_layers(sequence: str) -> list[str]:
        pattern = re.escape(sequence) + r"\.\d+\.weight"
        return [name.removesuffix(".weight") for name in weights if re.fullmatch(pattern, name)]

    def apply_layers(layers: list[str], x: Tensor, output_layer: str) -> Tensor:
        for layer in layers:
            x = activation(functional.linear(x, *get_parameters(layer)))
        return functional.linear(x, *get_parameters(output_layer))

    def extract_features(prefix: str, observations: Tensor) -> Tensor:
        x = observations.float() / divisor
        if f"{prefix}.cnn.0.weight" not in weights:  # an MlpPolicy
            return x.flatten(1)
        for index, stride in _NATURE_STRIDES.items():
            x = functional.conv2d(x, *get_parameters(f"{prefix}.cnn.{index}"), stride).relu()
        return functional.linear(x.flatten(1), *get_parameters(f"{prefix}.linear.0")).relu()

    def forward_dqn(observations: Tensor) -> tuple[Tensor, Tensor]:
        *layers, last = list_layers("q_net.q_net")
        features = extract_features("q_net.features_extractor", observations)
        q_values = apply_layers(layers, features, last)
        return q_values, q_values.amax(dim=1)

    def forward_ppo(observations: Tensor) -> tuple[Tensor, Tensor]:
        features = critic_features = extract_features("features_extractor", observations)
        if not options.get("share_features_extractor", True):
            critic_features = extract_features("vf_features_extractor", observations)
        shared = list_layers("mlp_extractor.shared_net")  # before version 1.8
        actor, critic = (
            shared + list_layers(f"mlp_extractor.{x}_net") for x in ("policy", "value")
        )
        values = apply_layers(critic, critic_features, "value_net")[:, 0]
        return apply_layers(actor, features, "action_net"), values

    return forward_dqn if is_dqn else forward_ppo


def _compute_checksum(weights: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for tensor in weights.values():
        checksum.update(tensor.detach().cpu().numpy().tobytes())
    return checksum.hexdigest()
