"""Fused kernels that take their configs from a tuned table."""

from fusetune_core.axes import Axis
from fusetune_core.space import Space
from fusetune_kernels.external.adopted.hook import patch_triton
from fusetune_kernels.external.decorator import autotune
from fusetune_kernels.kernel import Implementation, Kernel
from fusetune_kernels.ops.attention.api import flash_attention
from fusetune_kernels.ops.cross_entropy.api import fused_linear_cross_entropy
from fusetune_kernels.ops.glu.api import geglu, swiglu
from fusetune_kernels.ops.kronecker.api import update_kronecker_factors
from fusetune_kernels.ops.norm.api import FusedLayerNorm, FusedRMSNorm, fused_layer_norm, fused_rms_norm_fn
from fusetune_kernels.ops.rope.api import (
    fused_apply_rotary_pos_emb,
    fused_apply_rotary_pos_emb_2d,
    fused_apply_rotary_pos_emb_cached,
    fused_apply_rotary_pos_emb_thd,
)
from fusetune_kernels.patching.api import patch_model
from fusetune_kernels.runtime.record import record_from_environment as _record_from_environment
from fusetune_kernels.runtime.tables import load_configs
from fusetune_kernels.runtime.tables import load_from_environment as _load_from_environment
from fusetune_kernels.runtime.tracing import trace
from fusetune_kernels.runtime.warmup import warmup
from fusetune_kernels.sharding.kronecker import all_gather_grad_and_kronecker_factors_tp

__all__ = [
    "Axis",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "Implementation",
    "Kernel",
    "Space",
    "all_gather_grad_and_kronecker_factors_tp",
    "autotune",
    "flash_attention",
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_thd",
    "fused_layer_norm",
    "fused_linear_cross_entropy",
    "fused_rms_norm_fn",
    "geglu",
    "load_configs",
    "patch_model",
    "patch_triton",
    "swiglu",
    "trace",
    "update_kronecker_factors",
    "warmup",
]

_load_from_environment()
_record_from_environment()
