"""A configuration of the portable forward kernels, with the shared memory and the time that it takes."""

from __future__ import annotations

from dataclasses import dataclass, field

from ....cost.gpus import Gpu
from ....cost.limits import RESERVED_BYTES, fits_schedule, fits_shared_memory
from ....cost.problem import Problem, power_of_two
from ....cost.roofline import Execution, peak_flops
from ....cost.steps import overlapped, prologue_and_epilogue_seconds, row_seconds

# These two come from the count of instructions, and are not fitted.
_SPLIT_FLOPS = 12  # to make the pieces of one float32
_LAZY_SAVING = 6  # for each score

_MMA_RATE = 0.7  # of the nominal one
_SPILLING = 2.6  # the slowdown for each 256 float32 features, whose pieces crowd the registers


@dataclass(frozen=True)
class PortableConfig:
    rows: int  # of a tile of scores
    keys: int
    warps: int
    stages: int  # of Triton's pipeline
    lazy: bool = field(default=False, kw_only=True)  # see `common/lazy_walk.py`

    def fits(self, problem: Problem, gpu: Gpu) -> bool:
        return fits_shared_memory(self.shared_bytes(problem), gpu) and fits_schedule(problem, self.rows, self.keys)

    def shared_bytes(self, problem: Problem) -> int:
        key_width, value_width = power_of_two(problem.key_size), power_of_two(problem.value_size)
        queries = key_width + value_width * problem.latent
        buffered = self.stages * self.keys * (key_width + value_width) + self.rows * (queries + self.keys)
        loaded = self.stages * self.rows * self.keys * 4 * problem.score_loads
        for work, width in ((problem.on_keys, key_width), (problem.on_values, value_width)):
            if work:  # a gather spends half of its stages on the indices
                loaded += (self.stages - 1) // (1 + work.gathers) * self.keys * width * work.loaded_bytes
                buffered -= (self.stages - 1) * self.keys * width * work.stored
        # float32 pieces take six bytes for each element. WGMMA reads those of K and V from shared memory too.
        in_pieces = self.rows * (queries + self.keys) + self.keys * (key_width + value_width) * (self.rows >= 64)
        return buffered * problem.itemsize + loaded + 2 * in_pieces * (problem.itemsize == 4) + RESERVED_BYTES

    def execution(self, problem: Problem, gpu: Gpu) -> Execution:
        if gpu.multiplies_from_registers and problem.itemsize == 2 and not (problem.on_keys or problem.on_values):
            step = self._step_from_registers(problem, gpu)
        else:
            step = self.step_seconds(problem, gpu)
        return Execution(
            "prefill",
            self.rows,
            self.keys,
            step_seconds=step,
            item_seconds=step * (1 + self.lazy / 2) + prologue_and_epilogue_seconds(problem, self.rows, gpu),
            tiles_in_flight=self.stages - 1,
            occupancy=self.occupancy(problem, gpu),
        )

    def step_flops(self, problem: Problem) -> int:
        width = power_of_two(problem.key_size) + power_of_two(problem.value_size) * (1 + problem.latent)
        return 2 * self.rows * self.keys * width

    def step_seconds(self, problem: Problem, gpu: Gpu) -> float:
        rate = peak_flops(problem, gpu) * 0.575
        matmuls = self.step_flops(problem) / (rate if self.rows >= 64 else rate / 2)
        loads = problem.score_loads + problem.packs_documents  # it compares their labels for each score
        each_score = 22 - _LAZY_SAVING * self.lazy + 2 * problem.score_operations + 16 * loads
        split = self.keys * (self.rows + problem.key_size + problem.value_size) * (problem.itemsize == 4)
        softmax = (self.rows * self.keys * each_score + split * _SPLIT_FLOPS) / gpu.single_flops
        fixed = max(self.rows, 32) * 900 / gpu.single_flops
        on_keys = row_seconds(problem.on_keys, self.keys * problem.key_size, gpu)
        on_values = row_seconds(problem.on_values, self.keys * problem.value_size, gpu)
        width = power_of_two(max(problem.key_size, problem.value_size))
        crowding = width // (512 if problem.tf32 else 256) * problem.crowds_registers
        return (
            (overlapped(1.5, matmuls, softmax) + fixed) * _SPILLING**crowding * gpu.multiprocessors
            + on_keys
            + on_values
        )

    def _step_from_registers(self, problem: Problem, gpu: Gpu) -> float:
        """Fitted to an H100 with WGMMA turned off, where loading the operands hardly overlaps the matmuls."""
        key_width, value_width = power_of_two(problem.key_size), power_of_two(problem.value_size)
        loaded = self.warps * self.keys * (key_width + value_width) + self.rows * key_width // 2
        if self.rows < value_width:  # Triton then divides the columns among the warps, which must exchange the weights
            loaded *= 2
        each_score = _LAZY_SAVING * (not self.lazy) + 2 * problem.score_operations + 16 * problem.score_loads
        seconds = self.step_flops(problem) / (gpu.half_flops * _MMA_RATE) + 2 * loaded / gpu.shared_bandwidth
        return (seconds + self.rows * self.keys * each_score / gpu.single_flops) * gpu.multiprocessors

    def occupancy(self, problem: Problem, gpu: Gpu) -> int:
        threads = 32 * self.warps
        registers = min(255, 64 + self.rows * (power_of_two(problem.value_size) + 2 * self.keys) // threads)
        return max(1, min(gpu.shared_bytes // self.shared_bytes(problem), 65536 // (threads * registers)))
