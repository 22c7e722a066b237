"""The settings that scripts share, grouped by subject. configurator.py loads their values, and re-exports these names.

A script declares `class Settings(Training)`, adds its own with `name: type = setting(default, "description")`, and
overrides the methods of `Config` to tell shared code about its method.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

from errors import UserError
from packing import Row, Step, plan_steps

Function = Callable[..., Any]
Data = str | list[str] | list[dict[str, Any]]
RowKind = Literal["dialogues", "answers", "pairs", "prompts"]  # see data.py
LORA_LR_MULTIPLIER = 10


def setting(default: Any, meaning: str, affects_fingerprint: bool = True, **bounds: Any) -> Any:
    """Declare a setting. `meaning` is its --help text, and `bounds` are pydantic's gt, ge, lt and le.

    With `affects_fingerprint=False` the value may change when a run resumes. Models and data are declared that way,
    because they are compared by content.
    """
    extra: dict[str, Any] = {"affects_fingerprint": affects_fingerprint}
    return Field(default, description=meaning, json_schema_extra=extra, **bounds)


def affects_fingerprint(field: Any) -> bool:
    """Whether another value of this pydantic field makes a run a different run."""
    extra = field.json_schema_extra or {}
    return extra.get("affects_fingerprint", True)


def replace_default(field: FieldInfo, default: Any) -> Any:
    """A copy of a setting with another default, and the same description and bounds."""
    bounds = {}
    for constraint in field.metadata:
        bounds.update(asdict(constraint))
    return setting(default, field.description or "", affects_fingerprint(field), **bounds)


class SettingGroup(BaseModel):
    """Immutable, strictly typed settings."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    # The --help heading of the settings that this class itself declares. Without one, they are the script's own.
    help_title: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        """Let `lr: float = 1e-6` change an inherited default without dropping the description and bounds."""
        for base in cls.__bases__:
            for name, field in getattr(base, "model_fields", {}).items():
                if name in vars(cls) and not isinstance(vars(cls)[name], FieldInfo):
                    setattr(cls, name, replace_default(field, vars(cls)[name]))
        super().__init_subclass__(**options)


class ModelSettings(SettingGroup):
    help_title = "Model"
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Hub name[@revision], or a model or adapter directory",
        affects_fingerprint=False,
    )
    dtype: Literal["auto", "bfloat16", "float32"] = setting("auto", "compute dtype: auto, bfloat16 or float32")
    seed: int = setting(0, "seeds row order, new weights, rounding and sampling", ge=0)
    max_new_tokens: int = setting(128, "maximum tokens in a sampled completion", gt=0)
    show_samples: int = setting(3, "completions to print at each evaluation", affects_fingerprint=False, ge=0)


class DataSettings(SettingGroup):
    help_title = "Data"
    data: Data = setting(
        "", "file, directory, glob or Hub dataset (name[@subset][:split]), or a list", affects_fingerprint=False
    )
    eval_data: Data = setting("", "held-out data, in the same forms as data", affects_fingerprint=False)
    eval_fraction: float = setting(0.0, "without eval_data, the fraction of data's prompts to hold out", ge=0, lt=1)
    split_seed: int | None = setting(
        None,
        "reproduce release 0.3.0's held-out split for this seed; default: split by prompt hash",
        affects_fingerprint=False,
        ge=0,
    )
    map_row: Function | None = setting(
        None, "fn(row) -> row in a supported layout, or None to skip it", affects_fingerprint=False
    )
    chat_template: str = setting(
        "auto", '"auto" (the model\'s own), "none" (raw text) or a template file', affects_fingerprint=False
    )
    chat_template_kwargs: dict[str, Any] = setting({}, "variables for the template, such as enable_thinking")
    template_date: str = setting("", "YYYY-MM-DD for templates that print a date; default: the run's first day")
    max_len: int = setting(2048, "maximum tokens in a sequence", gt=1)
    cache_dir: str = setting(
        "~/.cache/nanoalign", "directory for tokenised data and reference log-probs", affects_fingerprint=False
    )


class PerformanceSettings(SettingGroup):
    help_title = "Memory and speed"
    micro_batch_tokens: int = setting(
        0,
        "token budget of a micro-batch, which determines gradient accumulation; 0 selects it by device",
        affects_fingerprint=False,
        ge=0,
    )
    rollout_tokens: int = setting(
        0,
        "capacity of the KV cache in tokens, shared with any recurrent states; 0 selects it by device",
        affects_fingerprint=False,
        ge=0,
    )
    custom_sharded_layers: list[str] = setting(
        [], "additional modules to make FSDP units, such as lm_head", affects_fingerprint=False
    )
    reshard_after_forward: bool | None = setting(
        None,
        "False all-gathers weights and reduces gradients once per step; default: False where that fits",
        affects_fingerprint=False,
    )
    hybrid_shard: bool = setting(False, "shard within a node, replicate across nodes", affects_fingerprint=False)
    cpu_offload: bool = setting(
        False, "keep weights, gradients and optimizer state in CPU memory", affects_fingerprint=False
    )
    compile: bool | None = setting(
        None, "torch.compile the layers; default: in long runs on a GPU", affects_fingerprint=False
    )


class RolloutShape(NamedTuple):
    """What an online script samples for each prompt. The memory plan is sized for it."""

    num_samples: int
    completions_per_row: int  # the maximum number of completions in one Row, which is never split


class Config(ModelSettings, DataSettings, PerformanceSettings):
    """The settings needed to read rows and run a model on them, and the facts that a script declares about itself."""

    section: ClassVar[str] = ""  # the name of the dict in a config file that holds this script's settings
    rows: ClassVar[RowKind] = "dialogues"
    columns: ClassVar[tuple[str, ...]] = ()  # numeric columns that every row must have; stored in Row.values
    scalar_head: ClassVar[bool] = False  # the model outputs one score instead of logits
    unused: ClassVar[tuple[str, ...]] = ()  # inherited settings that this script does not accept

    @classmethod
    def names(cls) -> list[str]:
        """The names of the settings that this script accepts."""
        return [name for name in cls.model_fields if name not in cls.unused]

    def replace(self, **settings: Any) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=settings)

    def get_ignored_settings(self) -> dict[str, str]:
        """Name -> reason, for each setting that has no effect given the others. As a flag, it is an error."""
        return {}

    def samples_completions(self) -> bool:
        """Whether the script generates completions for the prompts in its data."""
        return False

    def runs_episodes(self) -> bool:
        """Whether a sample may have several turns, and so depends on its whole row and may grow to max_len."""
        return False

    def needs_reference_copy(self) -> bool:
        """Whether the memory plan must reserve memory for a frozen copy of the policy."""
        return False

    def get_rollout_shape(self) -> RolloutShape | None:
        """None unless the script samples completions to train on."""
        return None

    def explain_collapse(self) -> str:
        """The advice that ends the warning about a collapsed model."""
        return "Lower lr or epochs"

    def explain_zero_gradient(self, metrics: dict[str, float]) -> str:
        """The likely cause when no step has produced a gradient. `metrics` are the last step's."""
        return "Does the loss depend on the model?"

    def get_rollout_records(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """The lines of rollouts.jsonl, without `step`, for the rows that a script passed to `run.end_step`."""
        return []

    def get_headline_metrics(self) -> list[str]:
        """The metrics that lead curves.png, the progress bar and the closing summary. A name may contain `*`."""
        return ["loss"]

    def get_closing_warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
        """Warnings to print when the run ends. `history` holds the lines of metrics.jsonl."""
        return []

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Raise UserError if the dataset does not suit these settings. Called before the model loads."""

    def check(self) -> None:
        """Raise UserError for settings that are each valid but conflict. An override calls super().check()."""
        if self.eval_data and self.eval_fraction:
            raise UserError("eval_data and eval_fraction are both set. Keep one; --eval_fraction=0 unsets the other.")
        if self.samples_completions() and self.max_new_tokens >= self.max_len:
            raise UserError(
                f"max_new_tokens={self.max_new_tokens} leaves no tokens for the prompt in max_len={self.max_len}."
            )


class Sampling(Config):
    """The base of a script that generates completions."""

    help_title = "Sampling"
    temperature: float = setting(1.0, "sampling temperature; 0 is greedy", ge=0)
    top_k: int = setting(0, "sample among the k most probable tokens; 0 disables it", ge=0)
    top_p: float = setting(1.0, "sample among the most probable tokens with this cumulative probability", gt=0, le=1)
    stop: list[str] = setting([], "strings that end a completion, as a stop token does")

    def samples_completions(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        if "" in self.stop:
            raise UserError("stop contains an empty string, which would end every completion at once.")


class OptimizationSettings(SettingGroup):
    help_title = "Optimization"
    batch_size: int = setting(16, "rows per optimizer step, over all ranks", gt=0)
    epochs: int = setting(1, "passes over the data", gt=0)
    max_steps: int | None = setting(None, "maximum number of optimizer steps", gt=0)
    shuffle: bool = setting(True, "False reads rows in file order")
    lr: float = setting(2e-5, f"peak learning rate; with LoRA, the default is {LORA_LR_MULTIPLIER} times this", ge=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting("linear", "constant, linear or cosine (to zero)")
    warmup_steps: int = setting(0, "steps over which lr rises linearly", ge=0)
    optimizer: Function | None = setting(None, "fn(parameters, cfg) -> one or several optimizers; default: AdamW")
    weight_decay: float = setting(0.0, "AdamW's weight decay, on matrices only", ge=0)
    grad_clip: float = setting(1.0, "maximum gradient norm; 0 disables clipping", ge=0)


class LoRASettings(SettingGroup):
    help_title = "LoRA"
    lora_rank: int = setting(0, "rank of the adapters; 0 trains every weight", ge=0)
    lora_alpha: float | None = setting(None, "adapters are scaled by alpha / rank; default: 2 x rank", gt=0)
    lora_targets: list[str] = setting([], "projections to adapt, such as q_proj; default: all of them")
    quantize: bool = setting(False, "store the frozen projections in 4 bits (QLoRA)")


class OutputSettings(SettingGroup):
    help_title = "Checkpoints and logging"
    out_dir: str = setting("", "output directory; default: out/NAME for train_NAME.py", affects_fingerprint=False)
    resume: bool = setting(
        False, "if out_dir holds a different run, continue from its checkpoint", affects_fingerprint=False
    )
    overwrite: bool = setting(
        False, "if out_dir holds a different or a finished run, replace it", affects_fingerprint=False
    )
    save_every: int = setting(
        0, "steps between checkpoints; 0 saves every five minutes", affects_fingerprint=False, ge=0
    )
    keep_checkpoints: int = setting(2, "number of most recent checkpoints to keep", affects_fingerprint=False, gt=0)
    keep_best: str = setting(
        "",
        "also keep the best checkpoint by this held-out metric; a loss or -name is minimised",
        affects_fingerprint=False,
    )
    eval_every: int = setting(
        0, "steps between evaluations; 0 evaluates at the start and the end", affects_fingerprint=False, ge=0
    )
    profile_steps: list[int] = setting([], "steps to write a torch.profiler trace for", affects_fingerprint=False)
    wandb_project: str = setting("", "log to this wandb project", affects_fingerprint=False)


class Training(OptimizationSettings, LoRASettings, OutputSettings, Config):
    """The base of a script that trains."""

    help_title = "Activation checkpointing"
    ac_mode: Literal["auto", "none", "full", "selective"] = setting(
        "auto",
        "layers to recompute in backward: auto (as many as memory requires), none, full or selective",
        affects_fingerprint=False,
    )
    ac_option: int = setting(2, "ac_mode=selective recomputes every n-th layer", affects_fingerprint=False, gt=0)

    def __init__(self, **settings: Any) -> None:
        """Fill in the defaults that depend on lora_rank, which has not been validated yet."""
        rank = settings.get("lora_rank")
        uses_lora = isinstance(rank, int) and rank > 0
        if settings.get("lr") is None:
            settings["lr"] = type(self).model_fields["lr"].default
            if uses_lora:
                settings["lr"] *= LORA_LR_MULTIPLIER
        if uses_lora and settings.get("lora_alpha") is None:
            settings["lora_alpha"] = 2.0 * settings["lora_rank"]
        super().__init__(**settings)

    def check(self) -> None:
        super().check()
        if self.quantize and not self.lora_rank:
            raise UserError("quantize needs lora_rank, since 4-bit weights cannot be trained.")
        if self.resume and self.overwrite:
            raise UserError("resume and overwrite are both set. Keep one.")
        has_held_out_rows = bool(self.eval_data or self.eval_fraction)
        if self.keep_best and not (self.eval_every and has_held_out_rows):
            raise UserError("keep_best needs eval_every, and eval_data or eval_fraction.")

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not self.lora_rank:
            ignored |= dict.fromkeys(["lora_alpha", "lora_targets"], "lora_rank is 0")
        return ignored

    def plan(self, n_rows: int) -> list[Step]:
        """Every optimizer step of a run on a dataset of `n_rows` rows."""
        return plan_steps(n_rows, self.seed, self.shuffle, self.epochs * n_rows, self.batch_size, self.max_steps)
