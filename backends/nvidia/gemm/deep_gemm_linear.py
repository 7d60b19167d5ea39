"""`linear_fp8` and `output_projection` on DeepGEMM, after a launch of ours that leaves all as it reads it."""

from torch import Tensor

from backends.common.launch import Run, Target
from backends.common.linear import Linear, launchers
from backends.nvidia.runtime.deep_gemm import start_runtime
from backends.portable.gemm.linear_input import prepare


def _plan(target: Target, problem: Linear) -> Run:
    rows, (groups, _, K), gemm = len(problem.x), problem.weight.shape, target.lib.gemm
    first = prepare(
        target, problem, problem.weight.dtype, for_library=True, power_of_two=target.platform.arch != "sm90"
    )
    start_runtime(target.lib, problem.x.device)

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        values, by_columns, scale = first(x, table, positions, scale)
        assert by_columns is not None
        scales = by_columns.T[:rows]
        if positions is None:
            gemm((values, scales), (weight, scale), out)
        else:
            a = values.view(rows, groups, K), scales.unflatten(1, (groups, -1))
            gemm("bhr,hdr->bhd", a, (weight, scale), out, recipe=(1, 128, 128))

    return run


linear_fp8, output_projection = launchers(_plan)
