"""Numbers of every sort from Python and NumPy, in each argument of a public function that takes one."""

import enum
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from support.conformance import agree

X, ANGLES = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((4, 4, 2, 8), (8, 1, 1, 8)))
TABLE = ANGLES[:, 0, :, :4][None]
Count = enum.IntEnum("Count", {"TWO": 2, "EIGHT": 8})


def factors(beta):
    pair = [torch.eye(2), torch.eye(8)]
    fk.update_kronecker_factors(pair, X[0, 0], beta)
    return pair


def cross_entropy(**options):
    return fk.fused_linear_cross_entropy(X[0, :, 0], X[1, :, 0], torch.arange(4), **options)


REAL = {
    "cross_entropy softcap": lambda value: cross_entropy(softcap=value),
    "rms_norm eps": lambda value: fk.fused_rms_norm_fn(X, None, value),
    "layer_norm eps": lambda value: fk.fused_layer_norm(X, 8, eps=value),
    "attention scale": lambda value: fk.flash_attention(X, X, X, scale=value),
    "shampoo_beta": factors,
}
WHOLE = {
    "ignore_index": (2, lambda value: cross_entropy(ignore_index=value)),
    "offsets": (2, lambda value: fk.fused_apply_rotary_pos_emb(X, ANGLES, offsets=value)),
    "cached offsets": (2, lambda value: fk.fused_apply_rotary_pos_emb_cached(X, ANGLES, ANGLES, offsets=value)),
    "image size": (2, lambda value: fk.fused_apply_rotary_pos_emb_2d(X, value, value, TABLE, TABLE, TABLE, TABLE)),
    "window": (2, lambda value: fk.flash_attention(X, X, X, window=value)),
    "normalized_shape": (8, lambda value: fk.fused_layer_norm(X, value)),
    "normalized_shape in a list": (8, lambda value: fk.fused_layer_norm(X, [value])),
    "normalized_shape in a tuple": (8, lambda value: fk.fused_layer_norm(X, (value,))),
}
FLAGS = {
    "causal": lambda value: fk.flash_attention(X, X, X, causal=value),
    "causal with a scale": lambda value: fk.flash_attention(X, X, X, causal=value, scale=0.5),
    "interleaved": lambda value: fk.fused_apply_rotary_pos_emb(X, ANGLES, value, interleaved=value),
}


def eager_and_compiled(function, value):
    """The first comes with nothing remembered, so that an equal plain number cannot answer for it."""
    fk.load_configs(None)
    torch.compiler.reset()
    return [function(value), torch.compile(lambda: function(value), backend="aot_eager")()]


@pytest.mark.parametrize("name", REAL)
def test_real_numbers(name):
    for value in (np.float16(0.5), np.float32(0.5), np.float64(0.5), Fraction(1, 2), Decimal("0.5"), np.array(0.5)):
        fk.load_configs(None)
        agree(REAL[name](value), REAL[name](0.5))
    for value in (1, np.int8(1), np.uint64(1), Count.TWO):
        fk.load_configs(None)
        agree(REAL[name](value), REAL[name](float(value)))
    for value in (np.float32(0.5), 1):
        agree(eager_and_compiled(REAL[name], value), [REAL[name](float(value))] * 2)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("value", [float("nan"), 1j, np.complex64(1j), "half", [0.5], np.ones(2)], ids=repr)
def test_what_is_no_real_number_is_refused(name, value):
    with pytest.raises(InputError, match=name.split()[-1]):
        REAL[name](value)


@pytest.mark.parametrize("name", WHOLE)
def test_whole_numbers(name):
    number, function = WHOLE[name]
    for kind in (np.int8, np.uint8, np.int32, np.uint64, Count):
        fk.load_configs(None)
        agree(function(kind(number)), function(number))
    agree(eager_and_compiled(function, np.int64(number)), [function(number)] * 2)


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    for value in (np.True_, np.False_, 1, 0, None):
        fk.load_configs(None)
        agree(FLAGS[name](value), FLAGS[name](bool(value)))
