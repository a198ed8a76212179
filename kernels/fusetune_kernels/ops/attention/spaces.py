"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

from typing import Any

from fusetune_core.gpus import power_of_two, shared_limit, warp_size
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import huge_page_choices, thread_choices
from fusetune_kernels.backends.triton.descriptors import DESCRIPTOR_ARCHS
from fusetune_kernels.ops.attention.problems import is_masked, is_padded, kv_layout, window
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

MAX_HEAD_DIM = 1024  # wider heads go to PyTorch
_SCATTERED = ("2-3", "strided", "expanded")  # layouts whose channels are not adjacent
_DECODE_ROWS = 12
_CPU_ROWS, _CPU_KEYS = (16, 32, 64, 128, 256, 512), (24, 48, 96, 144, 192, 288)
_GPU_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_CHECKED = ("sm_80", "sm_90", "sm_100")  # where the tighter bounds on shared memory were compared with the compiler's
ADDED: dict[str, Any] = {"interleave": 1, "loads": "pointers"}  # what a Triton config without these means


def _group(p: Problem) -> int:
    return p["heads"] // p["kv_heads"]


def _length(p: Problem, axis: str) -> int:
    """Of one sequence; the mean, when they are packed."""
    return -(-p[axis] // p["batch"]) if p["packed"] else p[axis]


def _seen(p: Problem) -> int:
    """The most keys that one query sees."""
    keys = _length(p, "kv_len")
    return min(keys, window(p) * (1 if p["causal"] or p["seq_len"] == 1 else 2) or keys)


def _rows(p: Problem) -> int:
    """The queries that read one head of k and v. The kernels tile over these."""
    return _length(p, "seq_len") * _group(p)


def _units(p: Problem) -> int:
    return p["batch"] * p["kv_heads"]


def _fusable(p: Problem) -> bool:
    small = max(p["head_dim"], p["value_dim"]) <= MAX_HEAD_DIM and p["seq_len"] * p["heads"] < 2**30 > p["kv_len"]
    return p.dtype in FUSED_DTYPES and all(size for _, size in p.sizes) and small


def _covering(choices: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The choices up to the first that holds `size`."""
    return tuple(choice for i, choice in enumerate(choices) if i == 0 or choices[i - 1] < size)


def _at_most(choices: tuple[int, ...], limit: float) -> int:
    return max(choice for choice in choices if choice <= limit or choice == choices[0])


def _decodes(p: Problem) -> bool:
    vectors = p["head_dim"] % 8 == 0 and p["value_dim"] % 16 == 0 and kv_layout(p) not in _SCATTERED
    return p.pass_ == "forward" and not p["packed"] and _rows(p) <= _DECODE_ROWS and vectors


def _cpu_choices(p: Problem, device: Device) -> dict[str, tuple[int, ...]]:
    threads = thread_choices(device.units)
    if _decodes(p):
        return {
            "threads": threads,
            "keys": _covering((16, 32, 64, 128), p["kv_len"]),
            "heads": _covering((1, 2, 4, 8, 16, 32), p["kv_heads"]),
            "splits": tuple(n for n in threads if n == 1 or 32 * n <= p["kv_len"]),
        }
    backward = p.pass_ == "backward"
    tokens = p["seq_len"] * p["heads"] + backward * p["kv_len"] * p["kv_heads"]
    written = tokens * (1 if p["packed"] else p["batch"]) * p["value_dim"] * DTYPES[p.dtype].itemsize
    choices = {
        "threads": threads,
        "rows": _covering(_CPU_ROWS, _rows(p)),
        "keys": _covering(_CPU_KEYS, _length(p, "kv_len")),
        "huge_pages": huge_page_choices(written),
        "copy": (False, True) if kv_layout(p) in _SCATTERED else (False,),
    }
    if backward:  # each split holds its own dk and dv, so only as many as the threads could use
        choices["splits"] = tuple(n for n in threads if n == 1 or n * _units(p) < 8 * device.units)
    return choices


def numba_space(p: Problem, device: Device) -> Space | None:
    return Space(_cpu_choices(p, device)) if _fusable(p) else None


def _even_splits(choices: tuple[int, ...], items: int, threads: int) -> int:
    """The fewest that leave the threads idle for at most an eighth of the time."""
    return next((n for n in choices if 8 * (-items * n % threads) <= items * n), choices[-1])


def numba_default(p: Problem, device: Device) -> Params:
    """Blocks of k and v that fill at most a third of a 512 KiB cache, and several tiles for each thread."""
    choices, channels = _cpu_choices(p, device), p["head_dim"] + p["value_dim"]
    work = _units(p) * max(_rows(p), 4) * _seen(p) * channels
    threads = _at_most(choices["threads"], work >> 18)
    if _decodes(p):
        heads = 1 if kv_layout(p) == "1-2" else choices["heads"][-1]
        items = p["batch"] * -(-p["kv_heads"] // heads)
        splits = _even_splits(choices["splits"], items, threads)
        heads = _at_most(choices["heads"], min(heads, _units(p) * splits / threads * 1.5))
        return {"threads": threads, "keys": _at_most(choices["keys"], 32), "heads": heads, "splits": splits}
    backward = p.pass_ == "backward"
    rows = min(256 if backward else 512, _units(p) * _rows(p) / (4 * threads) if threads > 1 else 512)
    params = {
        "threads": threads,
        "rows": _at_most(choices["rows"], max(rows, 64)),
        "keys": _at_most(choices["keys"], max(min(96 if backward else 192, 43_000 // channels), 48)),
        "huge_pages": choices["huge_pages"][-1],
        "copy": kv_layout(p) == "2-3",
    }
    return params | {"splits": _even_splits(choices["splits"], _units(p), threads)} if backward else params


def padded(channels: int, most: int) -> int:
    """The channels of a head that a GPU program holds at once."""
    return min(max(power_of_two(channels), 16), most)


def shared_bytes(p: Problem, device: Device, c: Params) -> int:
    """An upper bound on the shared memory of the config's kernels."""
    item, tile, step = DTYPES[p.dtype].itemsize, c["tile"], max(c["step"], c.get("kv_step", 0))
    dim, value_dim = padded(p["head_dim"], c["channels"]), padded(p["value_dim"], c["channels"])
    backward, amd = p.pass_ == "backward", device.arch.startswith("gfx")
    chunked = p["head_dim"] > dim or (backward and p["value_dim"] > value_dim)
    held = tile * (dim + backward * value_dim) * item
    streamed = step * (dim + value_dim) * item + backward * 8 * step
    scores, result = tile * step * item, tile * max(dim, value_dim) * 4
    if amd:  # operands that stay go to registers, and the last stage is not in shared memory
        buffers = max(c["stages"] - 1, 1) + backward
        return max(buffers * (streamed + chunked * held) + scores, tile * max(dim, value_dim) * item)
    split = p.dtype == "fp32"  # three TF32 products need each operand's high and low parts
    loads = c.get("loads", "pointers")
    if not (backward or chunked) and device.arch in _CHECKED:
        from_shared = device.arch != "sm_80" and tile >= 64 and c["warps"] >= 4  # where products read their operands
        if from_shared and not split and tile >= 16 * c["warps"]:
            # A warp has whole rows of scores, so they stay where they are. Blackwell's warps still exchange row sums.
            scores = 2048 if device.arch == "sm_100" and loads != "specialised" else 0
        elif not (from_shared or is_padded(p)) and loads == "pointers" and c["stages"] > 1:
            # The last stage is in registers. The loop that skips padding would need its room.
            parts = 2 if c.get("tensor_cores") else 1
            return max(parts * (held + scores) + (c["stages"] - 1) * streamed + 1024, result)
    looping = held * (c["stages"] if chunked else 1) + c["stages"] * streamed + (1 + backward) * scores
    looping += split * (held + (1 + backward) * streamed + scores)
    if loads == "specialised":  # more barriers; and backward, Triton 3.6 keeps one more fp32 tile
        return max(looping + backward * result, result) + 3072
    return max(looping + 1024, result)


def _registers(p: Problem, c: Params, lanes: int) -> float:
    """The fp32 accumulators and scores that each thread holds."""
    dim, value_dim = padded(p["head_dim"], c["channels"]), padded(p["value_dim"], c["channels"])
    if p.pass_ == "forward":
        return c["tile"] * (value_dim + c["step"]) / (lanes * c["warps"])
    return c["tile"] * max(dim + 2 * c["step"], dim + value_dim + 2 * c["kv_step"]) / (lanes * c["warps"])


def _gpu_fits(p: Problem, device: Device, c: Params) -> bool:
    if device.arch.startswith("sm_10") and c["tile"] >= 64 and _registers(p, {**c, "tile": 128, "warps": 4}, 32) > 384:
        return False  # Blackwell keeps these in 512 columns of tensor memory, beside the operands
    in_tensor_memory = device.arch == "sm_100" and p.dtype != "fp32" and (c["tile"], c["warps"]) == (128, 4)
    registers = 0 if in_tensor_memory else _registers(p, c, warp_size(device.arch))
    return shared_bytes(p, device, c) <= shared_limit(device.arch) and registers <= 224


def _specialised_columns(p: Problem, c: Params) -> float:
    """The tensor memory of specialised warps: the sums, two steps' products, and the half-precision weights."""
    dim, value_dim = padded(p["head_dim"], c["channels"]), padded(p["value_dim"], c["channels"])
    if p.pass_ == "forward":
        return value_dim + 2.5 * c["step"]
    return max(dim + 4.5 * c["step"], dim + value_dim + 5 * c["kv_step"])


def _can_load(p: Problem, c: Params) -> bool:
    """A descriptor moves a whole head, and leaves the ends of packed sequences to a second loop."""
    loads = c.get("loads", "pointers")
    if loads == "pointers":
        return True
    if max(p["head_dim"], p["value_dim"]) > c["channels"] or (kv_layout(p) in _SCATTERED and not c["copy"]):
        return False
    if loads == "specialised":
        pipelined = c["tile"] in (64, 128) and c["warps"] >= 4 and c["stages"] > 1
        return pipelined and not c["peel"] and _specialised_columns(p, c) <= 512
    return c["peel"] or not p["packed"]


def _loads(p: Problem, device: Device) -> tuple[str, ...]:
    aligned = all(p[axis] % 8 == 0 and p[axis] <= 256 for axis in ("head_dim", "value_dim"))
    if p.dtype == "fp32" or not aligned:
        return ("pointers",)
    one_loop = not (p["packed"] or is_padded(p))
    return ("pointers", "descriptors", "specialised")[: 3 if one_loop and device.arch == "sm_100" else 2]


def _gpu_choices(p: Problem, device: Device) -> dict[str, tuple[Any, ...]]:
    backward, widest, amd = p.pass_ == "backward", max(p["head_dim"], p["value_dim"]), device.arch.startswith("gfx")
    scattered = any(layout in _SCATTERED for layout in (p["transpose"], kv_layout(p), p["grad_layout"]))
    choices: dict[str, tuple[Any, ...]] = {
        "tile": (16, 32, 64, 128) if backward else _covering((16, 32, 64, 128, 256), max(_rows(p), 64)),
        "step": (16, 32, 64, 128),
        "channels": _covering((64, 128, 256), widest)[-1 if widest <= 128 and p.dtype != "fp32" else 0 :],
        "peel": (True,) if is_padded(p) and not backward else (False, True),
        "warps": (2, 4, 8),
        "stages": (1, 2) if amd else (1, 2, 3, 4),
        "copy": (False, True) if scattered else (False,),
        "interleave": (1, 4, 16, 64) if p["causal"] else (1,),
    }
    if p.dtype == "fp32" and not amd:
        choices["tensor_cores"] = (False, True)
    if device.arch in DESCRIPTOR_ARCHS:
        choices["loads"] = _loads(p, device)
    if backward:
        choices["kv_step"] = (16, 32, 64, 128)
        useful = [n for n in range(1, min(_group(p), 16) + 1) if _group(p) % n == 0]
        programs = _units(p) * -(-_length(p, "kv_len") // 128)
    else:
        useful = [n for n in _GPU_SPLITS if n == 1 or 64 * n <= _length(p, "kv_len")]
        programs = _units(p) * -(-_rows(p) // 128)
    return choices | {"splits": tuple(n for n in useful if n == 1 or n * programs <= 16 * device.units)}


def triton_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    return Space(_gpu_choices(p, device), lambda c: _can_load(p, c) and _gpu_fits(p, device, c), added=ADDED)


# (tile, step, kv_step, warps, stages), by the widest head that each is for. They are sized not to spill.
_Shapes = dict[int, tuple[int, int, int, int, int]]
_FORWARD: dict[str, _Shapes] = {
    "hopper": {64: (128, 128, 0, 8, 3), 128: (128, 64, 0, 8, 3), 256: (128, 16, 0, 8, 4)},
    "ampere": {64: (128, 32, 0, 4, 3), 128: (64, 32, 0, 4, 3), 256: (64, 32, 0, 8, 2)},
    "amd": {64: (128, 64, 0, 4, 1), 128: (128, 64, 0, 4, 1), 256: (64, 32, 0, 4, 1)},
    "fp32": {64: (64, 32, 0, 4, 2), 128: (32, 16, 0, 8, 2), 256: (16, 32, 0, 8, 1)},
}
_BACKWARD: dict[str, _Shapes] = {
    "hopper": {64: (64, 64, 64, 4, 3), 128: (128, 64, 32, 8, 3), 256: (32, 32, 32, 8, 2)},
    "ampere": {64: (64, 32, 32, 4, 3), 128: (64, 32, 16, 4, 3), 256: (32, 32, 32, 8, 2)},
    "amd": {64: (128, 64, 32, 4, 1), 128: (64, 32, 32, 4, 1), 256: (32, 16, 16, 4, 1)},
    "fp32": {64: (32, 32, 32, 8, 2), 128: (16, 32, 16, 8, 2), 256: (16, 16, 16, 8, 1)},
}


def triton_default(p: Problem, device: Device) -> Params:
    """FlashAttention-2's tiling, shrunk until it fits, with enough splits to give every SM two programs."""
    choices, backward, widest = _gpu_choices(p, device), p.pass_ == "backward", max(p["head_dim"], p["value_dim"])
    family = "amd" if device.arch.startswith("gfx") else "hopper" if device.arch in ("sm_90", "sm_100") else "ampere"
    channels = choices["channels"][-1] if widest <= 256 and p.dtype != "fp32" else _at_most(choices["channels"], 128)
    shapes = (_BACKWARD if backward else _FORWARD)["fp32" if p.dtype == "fp32" else family]
    summed = channels if backward or p["value_dim"] > 128 else min(channels, 128)  # these fill the registers
    tile, step, kv_step, warps, stages = shapes[summed]
    if device.arch == "sm_100":
        kv_step = min(kv_step, 32)
    if is_padded(p) and family == "ampere" and summed == 128:  # the mask's registers would spill
        warps = 8
    if widest > channels:
        tile, step, warps, stages = min(tile, 64), min(step, 64 if backward else 32), 8 if backward else 4, 2
    if not backward and _rows(p) <= 64:
        tile, warps = min(tile, 16 if _rows(p) <= 16 else 64), 4
    c = {"tile": tile, "step": step, "channels": channels, "warps": warps, "stages": min(stages, choices["stages"][-1])}
    c |= {"kv_step": kv_step} if backward else {}
    c |= {name: choices[name][-1] for name in ("copy", "tensor_cores") if name in choices}
    c |= {name: value for name, value in ADDED.items() if name in choices}
    for name, least in (
        ("stages", 2),
        ("step", 32),
        ("tile", 32),
        ("step", 16),
        ("kv_step", 16),
        ("tile", 16),
        ("stages", 1),
        ("channels", 64),
    ):
        while c.get(name, 0) > least and not _gpu_fits(p, device, c):
            c[name] = c[name] - 1 if name == "stages" else c[name] // 2
    programs = _units(p) * -(-(_length(p, "kv_len") if backward else _rows(p)) // c["tile"])
    wanted = 1 if programs >= device.units else 2 * device.units / programs
    c["peel"] = family != "hopper" or c["tile"] < 64 or summed > 128 or (is_masked(p) and not backward)
    return c | {"splits": _at_most(choices["splits"], wanted if backward else min(wanted, _seen(p) / 256))}
