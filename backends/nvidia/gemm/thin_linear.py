"""The launch for thin_linear.cu."""

from backends.common.launch import Run, Target, cdiv
from backends.common.linear import Linear, launchers
from backends.nvidia.gemm import quantise_input
from backends.nvidia.runtime import nvrtc
from ops.gemm import E8M0

_THREADS, _REGISTERS = 256, 2**16


def _columns(N: int, crews: int, threads: int, num_sms: int) -> int:
    """Of a crew. More spread the work on the row thinner, as long as two blocks fit an SM and most SMs get one."""
    counts = (16, 8) if threads <= _THREADS and N % 16 == 0 else (8,)
    return next((count for count in counts if 2 * num_sms * crews * count <= 3 * N), 4)


def _plan(target: Target, problem: Linear) -> Run:
    weight = problem.weight.flatten(0, 1)
    N, K = weight.shape
    crews = max(_THREADS // (K // 16), 1)
    threads = cdiv(crews * K // 16, 32) * 32
    columns = _columns(N, crews, threads, target.platform.num_sms)
    registers = 128 if columns == 16 else 80 if problem.rotary or problem.is_normed else 64
    module = nvrtc.load(
        target,
        __file__,
        problem.x.device,
        **quantise_input.macros(problem),
        N=N,
        WEIGHT_STRIDE=weight.stride(0),
        IS_E8M0=problem.scale.dtype == E8M0,
        COLUMNS=columns,
        CREWS=crews,
        RESIDENT=_REGISTERS // (threads * registers),
        IS_CONSTANT=problem.constant_weight,
    )
    grid = cdiv(N, crews * columns), threads
    return nvrtc.Launch(module, "hal_linear_fp8_thin_sm90", *grid, "fi", problem.number, problem.last_position)


linear_fp8, output_projection = launchers(_plan)
