"""What a speed benchmark measures: a workload, the baseline's settings for it, and one side's job."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from bench.commands import INSTRUCT_MODEL
from files import read_json, write_json

Task = Literal["sft", "dpo", "reward", "online_dpo", "grpo", "generate", "prepare"]
Side = Literal["nanoalign", "baseline"]
Result = dict[str, Any]  # one job's figures: those of timing.compute_throughput, and peak_gb

SIDES: tuple[Side, ...] = ("nanoalign", "baseline")

# The same on both sides, in every workload.
LEARNING_RATE = 1e-6
MAX_LEN = 4096
GRPO_NUM_SAMPLES = 8


@dataclass(frozen=True)
class Baseline:
    """How TRL runs a workload. For generation the library is transformers, and for SFT it may be torchtune."""

    requirements: str = ""  # installed with pip under --out; default: the installed libraries
    micro_batch_size: int = 1  # rows in a forward pass; for GRPO, completions
    sort_by_length: bool = False
    continuous_batching: bool = False
    prefill_every_turn: bool = False  # in episodes, keep no KV cache between turns, as in TRL's own tool loop
    cudnn_attention: bool = False  # it builds a plan for each new shape, so it needs padded lengths
    expandable_segments: bool = False  # of the CUDA allocator
    default_malloc: bool = False  # if False, it gets nanoalign's malloc settings, which trade memory for speed
    trainer_config: dict[str, Any] = field(default_factory=dict)  # passed to the TRL trainer's config class

    def update_config(self, **trainer_config: Any) -> Self:
        return replace(self, trainer_config=self.trainer_config | trainer_config)

    def toggle_config(self, name: str) -> Self:
        return self.update_config(**{name: not self.trainer_config.get(name)})


@dataclass(frozen=True, kw_only=True)
class Workload:
    task: Task
    dataset: str  # the benchmark command maps this name to rows
    batch_size: int  # rows in a step
    warmup_steps: int = 2  # not timed. The second is the first to hold both activations and optimizer state.
    timed_steps: int = 4
    model: str = INSTRUCT_MODEL
    world_size: int = 1
    lora_rank: int = 0
    quantize: bool = False
    max_new_tokens: int = 64
    reward: str = "hash_reward"  # a function in bench/speed/rewards.py
    run_episode: str = ""  # for GRPO, a generator in bench/speed/episodes.py; it replaces `reward`
    settings: dict[str, Any] = field(default_factory=dict)  # nanoalign's, where they differ from the defaults
    baseline: Baseline = field(default_factory=Baseline)  # the fastest that --search found

    @property
    def step_count(self) -> int:
        return self.warmup_steps + self.timed_steps

    @property
    def row_count(self) -> int:
        """No row is used twice, so no timed row has been seen in the warm-up."""
        return self.step_count * self.batch_size


@dataclass(frozen=True)
class Job:
    """One side of one workload. Its inputs and outputs are files in `directory`."""

    side: Side
    workload: Workload
    directory: Path

    @property
    def data_path(self) -> Path:
        return self.directory / "rows.jsonl"

    @property
    def cache_directory(self) -> Path:
        return self.directory / "cache"

    @property
    def run_directory(self) -> Path:
        return self.directory / "run"

    @property
    def result_path(self) -> Path:
        return self.directory / "result.json"

    def save(self) -> None:
        write_json(self.directory / "job.json", {"side": self.side, "workload": asdict(self.workload)})

    @classmethod
    def load(cls, directory: Path) -> Self:
        stored = read_json(directory / "job.json")
        fields = stored["workload"]
        fields["baseline"] = Baseline(**fields["baseline"])
        return cls(stored["side"], Workload(**fields), directory)
