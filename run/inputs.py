"""Load and check a run's data and starting weights, before the model is built."""

from configurator import Training
from data import Dataset, describe_datasets, load_data
from errors import UserError
from formats.chat import ChatRenderer
from ops import distributed
from pretrained.weights import PretrainedWeights
from run.log import print_rank0


def load_datasets(
    cfg: Training, chat: ChatRenderer, held_out_keys: list[str] | None, is_format_1: bool
) -> tuple[Dataset, Dataset]:
    """Return the training and held-out rows. A run that started in format 1 keeps that format's rules."""
    train, held_out = load_data(cfg, chat, cfg.rows, split_kept=is_format_1, held_out_keys=held_out_keys)
    for dataset in (train, held_out):
        if not is_format_1:
            dataset.check_kept(cfg)
        if dataset:
            cfg.check_rows(map(dataset.__getitem__, range(len(dataset))))
    if len(set(distributed.all_gather_object(train.digest()))) > 1:
        raise UserError("the ranks read different data. Do the nodes have the same files, and is map_row repeatable?")
    print_rank0(describe_datasets(cfg, train, held_out))
    return train, held_out


def open_policy_weights(cfg: Training, chat: ChatRenderer, train: Dataset) -> PretrainedWeights:
    weights = PretrainedWeights(cfg.model, cfg.seed, cfg.scalar_head)
    if weights.arch.scalar_head and not cfg.scalar_head:
        raise UserError(f"model {cfg.model} is a reward model. It can be the reward, but not the policy.")
    max_token_id = max(train.metadata["largest_id"], *chat.stop_ids)
    vocab_size = weights.arch.vocab_size
    if max_token_id >= vocab_size:
        raise UserError(
            f"{cfg.model}: the tokenizer gave id {max_token_id}, but the model has {vocab_size} embeddings."
        )
    if cfg.quantize and weights.is_adapter:
        raise UserError(f"quantize needs a full model, and {cfg.model} is an adapter. Use its run's final/.")
    if weights.is_random:
        print_rank0(f"{cfg.model} has no weight files, so training starts from RANDOM weights")
    return weights


def find_new_token(chat: ChatRenderer, is_raw: bool) -> int | None:
    """Return the end-of-turn token if the model has never used it as one. LoRA must then train its row of the head."""
    if is_raw or chat.end_of_turn in chat.tokenizer.eos_ids:
        return None
    return chat.end_of_turn
