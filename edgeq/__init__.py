"""Train pixel DQNs on a desktop, export them as int8 ONNX, and run them on a Raspberry Pi.

Each name imports its module on first use, so `from edgeq import Policy` loads neither torch nor
gymnasium.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from edgeq.utils.errors import EdgeqError as EdgeqError
from edgeq.utils.errors import translate_missing_extras

if TYPE_CHECKING:
    from edgeq.conversion.export import export as export
    from edgeq.datasets.importing import import_demos as import_demos
    from edgeq.datasets.info import demos_info as demos_info
    from edgeq.datasets.minari_datasets import export_demos as export_demos
    from edgeq.datasets.recording import record_demos as record_demos
    from edgeq.experiments.reports.report import report as report
    from edgeq.experiments.studies.study import study as study
    from edgeq.inference.evaluate import evaluate as evaluate
    from edgeq.inference.policy import Policy as Policy
    from edgeq.inference.preview import preview as preview
    from edgeq.online.agent import OnlineAgent as OnlineAgent
    from edgeq.online.deploy import deploy as deploy
    from edgeq.online.doctor import doctor as doctor
    from edgeq.online.run import run as run
    from edgeq.online.status import status as status
    from edgeq.profiling.sweep import profile as profile
    from edgeq.replay import ReplayBuffer as ReplayBuffer
    from edgeq.training.distillation import distill as distill
    from edgeq.training.imitation import imitate as imitate
    from edgeq.training.train import train as train

__version__ = "0.2.0"

# onnxruntime would otherwise store a persistent machine id and report each session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULE_BY_NAME = {
    "OnlineAgent": "online.agent",
    "Policy": "inference.policy",
    "ReplayBuffer": "replay",
    "demos_info": "datasets.info",
    "deploy": "online.deploy",
    "distill": "training.distillation",
    "doctor": "online.doctor",
    "evaluate": "inference.evaluate",
    "export": "conversion.export",
    "export_demos": "datasets.minari_datasets",
    "imitate": "training.imitation",
    "import_demos": "datasets.importing",
    "preview": "inference.preview",
    "profile": "profiling.sweep",
    "record_demos": "datasets.recording",
    "report": "experiments.reports.report",
    "run": "online.run",
    "status": "online.status",
    "study": "experiments.studies.study",
    "train": "training.train",
}
__all__ = ["EdgeqError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'edgeq' has no attribute {name!r}")
    with translate_missing_extras(name):
        return getattr(importlib.import_module(f"edgeq.{_MODULE_BY_NAME[name]}"), name)
