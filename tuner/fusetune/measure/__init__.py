"""Checks and times configs in a worker process. Importing this package does not import torch."""

from fusetune.measure.check.memory import memory_needed
from fusetune.measure.failures import OutOfTime, ProblemError
from fusetune.measure.worker.client import Worker, audit_device, has_device, visible_devices
from fusetune_core.moved import renamed

__getattr__ = renamed(__name__)

__all__ = ["OutOfTime", "ProblemError", "Worker", "audit_device", "has_device", "memory_needed", "visible_devices"]
