"""A game with hidden state: find the box that holds a three-digit code, and say the code, in three turns.

python train_sft.py examples/box_game.py     # the format of the moves, from a player that moves at random
python train_grpo.py examples/box_game.py    # the strategy
python eval.py examples/box_game.py

Every row has the same prompt. The box and the code are columns of the row, which the model never sees.
"""

import random
from collections.abc import Generator
from typing import Any

_BOXES = ("red", "blue")
_MAX_TURNS = 3
_RULES = 'One box holds a code. Say the code within 3 moves to win. Moves: "open red", "open blue", "say CODE".'


def describe_outcome(move: str, row: dict[str, Any]) -> str:
    """The game's response to a move that does not win."""
    if move == f"open {row['box']}":
        return f"The code is {row['code']}."
    if move in [f"open {box}" for box in _BOXES]:
        return "Empty."
    return "Wrong."


def run_episode(messages: list[dict], row: dict[str, Any]) -> Generator[list[dict], str, float]:
    """1 if the model says the code within `_MAX_TURNS` turns. A wrong or illegal move uses up a turn."""
    for _ in range(_MAX_TURNS):
        reply = yield messages
        move = reply.strip()
        if move == f"say {row['code']}":
            return 1.0
        outcome = describe_outcome(move, row)
        messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": outcome}]
    return 0.0


def make_rows(seed: int = 0) -> list[dict[str, Any]]:
    """One row for each three-digit code, in random order. The boxes alternate."""
    codes = list(range(100, 1000))
    random.Random(seed).shuffle(codes)
    prompt = [{"role": "user", "content": _RULES}]
    return [{"prompt": prompt, "box": _BOXES[index % len(_BOXES)], "code": code} for index, code in enumerate(codes)]


def make_transcript(row: dict[str, Any]) -> dict[str, Any]:
    """An SFT row: a game in which each move is uniform over opening a box and, once it has been seen, saying the code.

    That player wins 13 games in 36.
    """
    generator = random.Random(row["code"])
    episode = run_episode(row["prompt"], row)
    messages = next(episode)
    while True:
        moves = [f"open {box}" for box in _BOXES]
        if any(str(row["code"]) in message["content"] for message in messages):
            moves.append(f"say {row['code']}")
        move = generator.choice(moves)
        try:
            messages = episode.send(move)
        except StopIteration:
            return {"messages": [*messages, {"role": "assistant", "content": move}]}


# No held-out code occurs in training, so the model can only win by reading it in the game's response.
_rows = make_rows()
_held_out_rows = _rows[:32]
_warmup_rows = _rows[32:128]
_training_rows = _rows[128:]
_episode_settings = {"data": _training_rows, "eval_data": _held_out_rows, "eval_samples": 4}

max_new_tokens = 8
sft = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": [make_transcript(row) for row in _warmup_rows],
    "out_dir": "out/box_game_sft",
    "batch_size": 8,
    "lr": 2e-4,
}
grpo = _episode_settings | {
    "model": "out/box_game_sft/final",
    "out_dir": "out/box_game",
    "batch_size": 2,
    "num_samples": 8,
    "max_steps": 20,
    "lr": 3e-5,
}
eval = _episode_settings | {"model": "out/box_game/final"}
