"""Runs one suite of kernel tests under every implementation."""

import torch

from fusetune_core.types import Config
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.dispatch import force
from support.targets import DEVICES

HAS_GPU = torch.cuda.is_available()


class Under:
    """A role (triton, cpu or torch), the device that its tensors go on, and the hardware that its configs are for."""

    def __init__(self, role):
        self.role = role
        self.device = torch.device("cuda" if HAS_GPU and role != "cpu" else "cpu")
        self.interpreted = role == "triton" and not HAS_GPU
        self.hardware = DEVICES["sm_90"] if self.interpreted else describe_device(self.device)

    def default(self, kernel, problem):
        configs = kernel.defaults(problem, self.hardware)
        return next(c for c in configs if c.implementation == "torch") if self.role == "torch" else configs[0]

    def using(self, params):
        """Forces this role's default config with some parameters replaced."""

        def choose(kernel, problem):
            default = self.default(kernel, problem)
            return Config.of(default.implementation, default.params | params)

        return force(choose)
