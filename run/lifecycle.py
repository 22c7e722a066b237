"""`Run`, which a script's training loop calls: start or resume, record each step, and export the model."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

import shard
from configurator import Args, Training, find_config, get_cli_args, get_config_paths, load_config
from data import Dataset, load_chat
from engine import EVALUATION_ROWS, Metrics, learning_rate, make_optimizer
from errors import NonFiniteLossError, Result, RunAlreadyFinished, UserError
from files import iter_log
from formats.cache import seed_global_generators
from model import to_hf_key
from ops import distributed
from ops.dtensor import get_local_shard, get_shard_slice
from ops.hardware import get_hardware
from ops.host import get_local_world_size
from ops.rounding import add_dither
from packing import Row, Step, in_batches
from pretrained import hub
from pretrained.weights import read_config
from pretrained.writer import ExportMetadata
from run import resume
from run.best_checkpoint import BestCheckpoint
from run.checkpoint import FORMAT_VERSION, Checkpoints, read_state
from run.curves import plot_runs
from run.fingerprint import compute_fingerprint, get_data_digests
from run.inputs import find_new_token, load_datasets, open_policy_weights
from run.log import Log, get_peak_memory_gb, print_rank0
from run.memory_plan import WorkloadSize, plan_memory
from run.model_export import export_model, make_export_metadata
from run.output_directory import OutputDirectory, check_shared_filesystem, lock_directory
from run.probe import Probe, probe_model
from run.rank0 import write_on_rank0
from run.report import format_side_by_side, format_summary
from run.save_triggers import SaveSchedule, StopRequest
from run.state import RunState, parse_state, serialize_state
from run.stored_run import read_stored_run

MAX_ZERO_GRADIENT_STEPS = 20  # a run stops if none of its first steps has a gradient
Evaluation = Callable[[], dict[str, Any]]  # returns held-out metrics, and optionally "samples" to display


class Run[Settings: Training]:
    """Everything around a training loop:

        with Run(__file__, Settings, args) as run:
            for step in run.steps(evaluation):
                ...
                run.end_step(rows, metrics)
            return run.finish()

    Nothing is written to the output directory until a step has finished, so a failed start costs no earlier run.
    """

    # Starting

    def __init__(self, script: str, schema: type[Settings], args: Args | None = None) -> None:
        """Check the settings, the data and the output directory, in that order. Then load the model."""
        if args is None:
            args = get_cli_args()
        cfg = load_config(schema, args, script)
        distributed.init_distributed()
        self.name = get_run_name(Path(script), cfg)
        self.directory = Path(cfg.out_dir or f"out/{self.name}").expanduser()
        self.load_inputs(cfg.replace(out_dir=str(self.directory)))

        self.stop_request = StopRequest()
        self.evaluation: Evaluation = dict
        self.is_recording = False
        self.is_between_steps = True  # False from the optimizer's update until `end_step`
        self.step_start_time = time.perf_counter()
        self.log = Log(self.directory, self.cfg.get_headline_metrics())
        config_paths = [find_config(name) for name in get_config_paths(args)]
        with ExitStack() as cleanup:
            decision = distributed.run_on_rank0(lambda: self.open_output_directory(Path(script), config_paths, cleanup))
            if decision.is_finished:
                self.exit_as_finished(decision.changes)
            self.build_model_and_optimizer()
            self.restore_state(decision)
            cleanup.callback(self.log.close)
            self.cleanup = cleanup.pop_all()
        self.initial_allocated_bytes = get_allocated_bytes()

    def load_inputs(self, cfg: Settings) -> None:
        """Resolve the settings, and open the data and the weights. A stored run keeps its date, commits and split."""
        stored = distributed.run_on_rank0(lambda: read_stored_run(self.directory))
        template_date = distributed.run_on_rank0(lambda: resume.get_template_date(cfg, stored))
        split_seed, held_out_keys = resume.restore_split(cfg, stored)
        cfg = cfg.replace(template_date=template_date, split_seed=split_seed)
        self.pinned_commits = resume.get_pinned_commits(cfg, stored)
        hub.pin_commits(self.pinned_commits)
        self.is_format_1 = stored.started_in_format_1 and not cfg.overwrite

        read_config(cfg.model)  # refuses an unsupported model before the data is read
        self.chat = load_chat(cfg)
        self.train, self.held_out = load_datasets(cfg, self.chat, held_out_keys, self.is_format_1)
        self.is_raw: bool = not self.train.metadata["templated"]
        self.plan = cfg.plan(len(self.train))
        # Stored keys outlive the rows, so that a held-out prompt stays held out if it is removed and restored.
        self.held_out_keys = [] if cfg.eval_data else held_out_keys or self.held_out.get_prompt_keys()

        self.weights = open_policy_weights(cfg, self.chat, self.train)
        workload = WorkloadSize(len(self.plan), self.train.tokens_per_row, self.train.metadata["longest_row"])
        cfg, self.memory_plan = plan_memory(cfg, self.weights.arch, get_hardware(), workload)
        self.cfg = cfg
        self.model_digest = distributed.run_on_rank0(lambda: self.weights.digest)

    def open_output_directory(self, script: Path, config_paths: list[Path], cleanup: ExitStack) -> resume.StartDecision:
        """On rank 0: lock the directory until `cleanup` closes, and compare this run with the one that it holds."""
        cleanup.enter_context(lock_directory(self.directory))
        stored = read_stored_run(self.directory)  # again, since another process may have held the lock until now
        digests = {"script": self.name, "model": self.model_digest} | get_data_digests(self.train, self.held_out)
        fingerprint = compute_fingerprint(self.cfg, script, config_paths, digests)
        decision = resume.decide_start(self.cfg, stored, fingerprint, len(self.train))
        self.output_directory = OutputDirectory(self.cfg, stored, decision, fingerprint)
        return decision

    def exit_as_finished(self, changes: list[str]) -> None:
        result = self.read_result()
        if changes:
            write_on_rank0(self.directory, lambda: self.write_run_record(result.metrics["step"]))
            print_rank0(f"recorded these changes, but no step is left to train with them: {'; '.join(changes)}")
        print_rank0(f"this run has already finished. Its model is in {self.directory / 'final'}")
        raise RunAlreadyFinished(result)

    def build_model_and_optimizer(self) -> None:
        cfg = self.cfg
        if distributed.world_size() > get_local_world_size():
            check_shared_filesystem(self.directory)
        devices = f"{distributed.world_size()} x {distributed.get_device().type}"
        print_rank0(f"{cfg.model} on {devices} in {cfg.dtype}, writing to {self.directory}")
        print_rank0(self.memory_plan.describe(cfg))
        seed_global_generators(cfg.seed)
        self.model = shard.build_model(cfg, self.weights, find_new_token(self.chat, self.is_raw))
        self.optimizer = make_optimizer(cfg, self.model)
        self.export_metadata = make_export_metadata(cfg, self.model, self.chat, self.model_digest, self.is_raw)
        self.checkpoints = Checkpoints(self.directory / "checkpoints", self.model, self.optimizer)
        self.best_checkpoint = BestCheckpoint(self.checkpoints, cfg.keep_best) if cfg.keep_best else None

    def restore_state(self, decision: resume.StartDecision) -> None:
        self.state = RunState()
        if decision.changes:
            print_rank0(f"continuing over these changes: {'; '.join(decision.changes)}")
        if decision.checkpoint:
            self.load_checkpoint(decision.checkpoint)
        self.start_step = self.step
        self.start_logged_step = self.step - 1 if self.state.pending_metrics else self.step
        parameter_count = sum(parameter.numel() for parameter in self.model.get_trainable_parameters().values())
        self.save_schedule = SaveSchedule(self.cfg.save_every, self.step, parameter_count)
        for optimizer in self.optimizer:  # after loading, which takes an optimizer step to allocate the state
            optimizer.register_step_pre_hook(self.mark_update_started)

    def load_checkpoint(self, path: Path) -> None:
        stored_state = read_state(path)
        metadata = ExportMetadata.from_json(stored_state["recipe"])
        self.checkpoints.load(path, metadata.trained, stored_state.get("optimizer", {}))
        self.state = parse_state(stored_state)
        has_dither = metadata.dtype == "bfloat16"
        if self.cfg.dtype == "bfloat16" and not has_dither:
            for name, parameter in self.model.get_trainable_parameters().items():
                first_row = get_shard_slice(parameter).start
                add_dither(get_local_shard(parameter.detach()), self.cfg.seed, to_hf_key(name), first_row)
        print_rank0(f"resuming from {path}")

    def mark_update_started(self, *hook_args: Any) -> None:
        self.is_between_steps = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        with self.cleanup:
            if isinstance(error, Exception) and self.can_save_after(error):
                self.model.zero_grad()
                shard.reshard(self.model)
                with suppress(UserError):  # the original error is the one to report
                    print_rank0(f"\nsaved {self.save_checkpoint()}, to resume from")
        if isinstance(error, NonFiniteLossError):
            raise UserError(f"step {self.step + 1} {error}") from None

    def can_save_after(self, error: Exception) -> bool:
        """Saving is a collective, so every rank must have raised. The weights must be those of a finished step."""
        is_on_every_rank = distributed.world_size() == 1 or getattr(error, "is_on_every_rank", False)
        has_progress = self.step > max(self.save_schedule.last_save_step, self.state.zero_gradient_steps)
        return is_on_every_rank and has_progress and self.is_between_steps and self.is_recording

    # The training loop

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self.state.step

    @property
    def notes(self) -> dict[str, Any]:
        """The script's own JSON values, which checkpoints store."""
        return self.state.notes

    def schedule(self) -> list[tuple[Dataset, list[np.ndarray]]]:
        """The batches of row indices in which each dataset is first read: the first epoch's, and the evaluation's."""
        steps_per_epoch = math.ceil(len(self.train) / self.cfg.batch_size)
        train_batches = [step.indices for step in self.plan[:steps_per_epoch]]
        held_out_batches = in_batches(np.arange(len(self.held_out)), EVALUATION_ROWS)
        return [(self.train, train_batches), (self.held_out, held_out_batches)]

    def steps(self, evaluation: Evaluation = dict) -> Iterator[Step]:
        """Yield the remaining steps. A new run first evaluates its starting model."""
        self.evaluation = evaluation
        self.memory_plan.apply(self.cfg, self.model, get_allocated_bytes() - self.initial_allocated_bytes)
        if self.step == 0:
            self.state.initial_metrics, self.state.initial_probe = self.evaluate_model()
        self.log.show_progress_bar(self.start_logged_step, len(self.plan))
        self.stop_request.install_handlers(self.cleanup)
        if self.state.pending_metrics:  # the run stopped in the evaluation after its last step
            self.start_recording()
            self.evaluate_and_log_step()

        for step in self.plan[self.step :]:
            self.log.send_to_wandb()  # the last step is sent on exit, after the export
            if self.step == self.start_step:  # a checkpoint holds no samples
                step = step._replace(starts_rollout=True)
            seed_global_generators(self.cfg.seed, step.number)
            with self.profile_step(step.number):
                self.step_start_time = time.perf_counter()
                yield step
                if self.step != step.number:
                    raise UserError("a script must call run.end_step once in each step.")

    @contextmanager
    def profile_step(self, step_number: int) -> Iterator[None]:
        if step_number not in self.cfg.profile_steps:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(self.directory / f"trace_step{step_number}_rank{distributed.get_rank()}.json"))

    def end_step(self, rows: Sequence[Row], metrics: Metrics) -> None:
        """Record a step, then evaluate, save or stop if that is due."""
        seconds = time.perf_counter() - self.step_start_time
        state = self.state
        state.step += 1
        self.is_between_steps = True
        local_status = (get_peak_memory_gb(), self.stop_request.signal_number, self.save_schedule.is_due(self.step))
        statuses = distributed.all_gather_object(local_status)
        peak_memory_gb, stop_signal, is_save_due = map(max, zip(*statuses, strict=True))

        lr = learning_rate(self.cfg, self.step, len(self.plan))
        metrics = metrics | {"lr": lr} | compute_speed_metrics(rows, metrics, seconds)
        metrics["peak_memory_gb"] = peak_memory_gb
        if self.step == 1:
            metrics |= {f"eval/start/{name}": value for name, value in state.initial_metrics.items()}
        if metrics.get("grad_norm") == 0:
            state.zero_gradient_steps += 1
        state.pending_metrics = metrics

        self.start_recording()
        if self.cfg.get_rollout_shape():
            write_on_rank0(
                self.directory, lambda: self.log.write_rollouts(self.step, self.cfg.get_rollout_records(rows))
            )
        self.evaluate_and_log_step()
        self.check_any_gradient(metrics)
        self.save_if_due(is_save_due, stop_signal)

    def start_recording(self) -> None:
        """Make the first writes to the output directory, once."""
        if self.is_recording:
            return
        self.checkpoints.optimizer_state.get_values()  # report a state that cannot be saved now, and not at the end

        def open_logs() -> None:
            self.write_run_record(self.start_step)
            self.log.truncate(self.start_step, self.start_logged_step, bool(self.cfg.get_rollout_shape()))
            if self.start_step == 0 and self.state.initial_probe:
                self.log.write_samples(0, self.state.initial_probe.displayed_samples)
            if self.cfg.wandb_project:
                self.log.connect_wandb(self.output_directory.fingerprint.settings)

        write_on_rank0(self.directory, open_logs)
        self.is_recording = True

    def write_run_record(self, step: int) -> None:
        """On rank 0. What `resume` reads back is added to the fingerprint."""
        metadata = {
            "first format": 1 if self.is_format_1 else FORMAT_VERSION,
            "training rows": len(self.train),
            "Hub commits": self.pinned_commits | hub.get_resolved_commits(),
            "headline metrics": self.log.headline_metrics,
            "held-out prompts": self.held_out_keys,
        }
        self.output_directory.initialize(step, metadata)

    def evaluate_model(self) -> tuple[Metrics, Probe]:
        metrics = self.evaluation() if self.held_out else {}
        probe = probe_model(self.cfg, self.model, self.chat, self.held_out or self.train, self.state.initial_probe)
        probe.displayed_samples = metrics.pop("samples", probe.greedy_samples)
        if self.best_checkpoint:
            self.best_checkpoint.check_metric_exists(metrics)
        return metrics, probe

    def evaluate_and_log_step(self) -> None:
        state = self.state
        metrics = state.pending_metrics
        samples = []
        is_last = self.step == len(self.plan)
        is_evaluation_due = bool(self.held_out and self.cfg.eval_every) and self.step % self.cfg.eval_every == 0
        if is_last or is_evaluation_due:
            state.latest_metrics, state.latest_probe = self.evaluate_model()
            metrics = metrics | {f"eval/{name}": value for name, value in state.latest_metrics.items()}
            samples = state.latest_probe.displayed_samples
        write_on_rank0(self.directory, lambda: self.log.write_step(self.step, metrics, samples))
        state.pending_metrics = {}
        if is_evaluation_due and not is_last:  # `finish` does this for the last step, after the export
            if samples:
                print_rank0(format_side_by_side({f"step {self.step}": samples}))
            self.save_if_best()

    def check_any_gradient(self, metrics: Metrics) -> None:
        has_no_gradient = self.state.zero_gradient_steps == self.step
        if has_no_gradient and self.step >= min(MAX_ZERO_GRADIENT_STEPS, len(self.plan)):
            raise UserError(
                f"none of the {self.step} step(s) gave a gradient, so nothing was learnt and no model is written. "
                + self.cfg.explain_zero_gradient(metrics)
            )

    # Saving

    def save_if_due(self, is_save_due: bool, stop_signal: int) -> None:
        is_last = self.step == len(self.plan)
        if not is_last and not self.plan[self.step - 1].ends_rollout:  # a checkpoint holds no samples
            return
        if stop_signal:
            print_rank0(f"saved {self.save_checkpoint()}. Run the same command to resume.")
            raise SystemExit(128 + stop_signal)
        if is_save_due and not is_last:  # `finish` saves the last step, after the export
            self.save_checkpoint()

    def save_checkpoint(self) -> Path:
        start_time = time.monotonic()
        try:
            path = self.checkpoints.save(serialize_state(self.state, self.export_metadata), self.cfg.keep_checkpoints)
        finally:  # a failed save is not tried again on exit
            self.save_schedule.record_save(self.step, start_time)
        write_on_rank0(self.directory, lambda: self.output_directory.remove_overwritten_run())
        return path

    def save_if_best(self) -> None:
        if self.best_checkpoint:
            stored_state = serialize_state(self.state, self.export_metadata)
            self.best_checkpoint.update(stored_state, self.state.latest_metrics, self.state.initial_metrics)

    def finish(self) -> Result:
        """Export the model. Then write what is optional, and print a summary."""
        self.log.progress_bar.close()
        self.start_recording()
        export_model(self.directory, self.model, self.export_metadata, self.weights, self.chat)
        with warn_on_failure():
            write_on_rank0(self.directory, lambda: self.output_directory.complete_export())
            self.save_if_best()
        with warn_on_failure():
            if self.step > self.save_schedule.last_save_step:  # so that the run can be extended
                self.save_checkpoint()
        with warn_on_failure():
            curves_path = self.directory / "curves.png"
            write_on_rank0(curves_path, lambda: plot_runs([self.directory], curves_path))
        distributed.run_on_rank0(self.print_summary)

        stop_signal = max(distributed.all_gather_object(self.stop_request.signal_number))
        if stop_signal:  # too late to stop this run, but whatever follows it must not start
            raise SystemExit(128 + stop_signal)
        return self.read_result()

    def print_summary(self) -> None:
        history = list(iter_log(self.directory / "metrics.jsonl"))
        print_rank0(format_summary(self.cfg, self.state, history, bool(self.held_out)))
        if self.best_checkpoint:
            print_rank0(self.best_checkpoint.describe())
        outputs = f"the model is in {self.directory / 'final'}"
        if self.cfg.lora_rank:
            outputs += f", its adapter in {self.directory / 'adapter'}"
        print_rank0(f"{outputs}, and its curves in {self.directory / 'curves.png'}")

    def read_result(self) -> Result:
        last_record = distributed.run_on_rank0(lambda: [{}, *iter_log(self.directory / "metrics.jsonl")][-1])
        return Result(self.directory, last_record)


def get_run_name(script: Path, cfg: Training) -> str:
    """A copy of a script is named by its file, so that it has its own default output directory."""
    name = script.stem.removeprefix("train_")
    if cfg.section.startswith(name):
        return cfg.section
    return name


def get_allocated_bytes() -> int:
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else 0


def compute_speed_metrics(rows: Sequence[Row], metrics: Metrics, seconds: float) -> Metrics:
    """`time/train` is what the script's own `time/...` metrics leave of the step's `seconds`."""
    token_count = sum(len(sequence.ids) for row in rows for sequence in row.answers)
    speed_metrics = {"tokens_per_s": token_count / seconds, "time_per_1k": 1000 * seconds / max(len(rows), 1)}
    phase_seconds = [value for name, value in metrics.items() if name.startswith("time/")]
    if phase_seconds and "time/train" not in metrics:
        speed_metrics["time/train"] = seconds - sum(phase_seconds)
    return speed_metrics


@contextmanager
def warn_on_failure() -> Iterator[None]:
    """For writes after the export, whose failure does not fail the run."""
    try:
        yield
    except UserError as error:
        print_rank0(f"warning: the model is complete, but the run {error}")
