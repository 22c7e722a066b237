"""The scheduler, driven by scripted tokens instead of a model."""

from dataclasses import replace

import numpy as np
import pytest

from inference.scheduler import Scheduler, SchedulerConfig
from inference.sequence import Request, Sequence
from ops.decode_plan import BLOCK_SIZE

STOP_ID = 0


def make_sequences(prompt_lengths, samples_per_prompt, system_prompt_length=0):
    sequences = []
    for prompt_index, length in enumerate(prompt_lengths):
        prompt = np.where(np.arange(length) < system_prompt_length, 9, 10 + prompt_index)
        sequences += [Sequence(Request(prompt, (prompt_index, i)), uniforms=None) for i in range(samples_per_prompt)]
    return sequences


def make_scheduler(config, sequences):
    scheduler = Scheduler(config)
    scheduler.waiting.extend(sequences)
    return scheduler


def run_scripted(scheduler, lengths, check=lambda sequences, is_prefill: None):
    """The sequence with stream (p, i) samples the tokens 1, 2, ... and stops at lengths[p, i].

    Returns the number of decode steps.
    """
    decode_step_count = 0
    while scheduler.has_work():
        scheduler.allocate_or_preempt()
        prefilled = scheduler.schedule_prefill()
        sequences = prefilled or list(scheduler.running)
        token_count = 1 if prefilled else scheduler.config.steps_per_sync
        if not prefilled:
            decode_step_count += token_count
        assert sequences
        check(sequences, is_prefill=bool(prefilled))
        for sequence in sequences:
            numbers = len(sequence.token_ids) + np.arange(1, token_count + 1)
            token_ids = np.where(numbers < lengths[sequence.request.stream], numbers, STOP_ID)
            scheduler.append_tokens(sequence, token_ids.tolist(), [0.0] * token_count)
    return decode_step_count


class SimulatedCache:
    """Each slot holds a hash of its token's whole prefix and RoPE mode, as a real key depends on those."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.slots = np.zeros((1 + scheduler.config.block_count, BLOCK_SIZE), np.int64)
        self.states = {}

    def compute_keys(self, sequence):
        ids = sequence.get_token_ids().astype(np.int64)
        return np.cumsum((ids + 1) * np.arange(1, len(ids) + 1) ** 2) * 2 + sequence.use_long_rope

    def locate(self, sequence, positions):
        return np.array(sequence.block_table)[positions // BLOCK_SIZE], positions % BLOCK_SIZE

    def run_step(self, sequences, is_prefill):
        """Write what the model runner would. Then every running sequence must find its own keys."""
        config = self.scheduler.config
        for sequence in sequences:
            if is_prefill and sequence.copied_block is not None:
                copied_count = sequence.cached_token_count % BLOCK_SIZE
                expected = self.compute_keys(sequence)[: sequence.cached_token_count][-copied_count:]
                assert np.array_equal(self.slots[sequence.copied_block, :copied_count], expected)
        for sequence in sequences:
            start = sequence.cached_token_count // BLOCK_SIZE * BLOCK_SIZE if is_prefill else len(sequence) - 1
            stop = len(sequence) if is_prefill else start + config.steps_per_sync
            # A decode step also writes the tokens 1, 2, ... that follow, even past the end of the sequence.
            future = np.arange(1, config.steps_per_sync) + len(sequence.token_ids)
            keys = self.compute_keys(replace(sequence, token_ids=[*sequence.token_ids, *future]))
            self.slots[self.locate(sequence, np.arange(start, stop))] = keys[start:stop]
        assert len(self.scheduler.running) <= config.max_num_seqs
        blocks = [block for sequence in self.scheduler.running for block in sequence.block_table]
        assert np.bincount(blocks, minlength=len(self.slots)).tolist() == self.scheduler.block_manager.ref_counts
        assert 0 not in blocks
        for sequence in sequences:
            assert sequence.use_long_rope == (len(sequence) > config.long_rope_threshold)
            actual = self.slots[self.locate(sequence, np.arange(len(sequence)))]
            assert np.array_equal(actual, self.compute_keys(sequence))
        if config.state_count:
            self.update_states(sequences, is_prefill)

    def update_states(self, sequences, is_prefill):
        """A state is the key of the last token that it has seen. Each step must start from the right one."""
        slots = [sequence.state_slot for sequence in self.scheduler.running]
        assert len(set(slots)) == len(slots) and 0 not in slots
        writes = {}
        computed_keys = set()
        for sequence in sequences:
            keys = self.compute_keys(sequence)
            start = sequence.prefill_start if is_prefill else len(sequence) - 1
            slot = sequence.initial_state_slot if is_prefill else sequence.state_slot
            if start == 0:
                assert slot == 0
            elif not (is_prefill and keys[start - 1] in computed_keys):
                assert self.states[slot] == keys[start - 1]
            computed_keys.update(keys[start:])
            writes[sequence.state_slot] = keys[-1]
            if is_prefill:
                writes |= {slot: keys[length - 1] for length, slot in sequence.snapshot_slots.items()}
        self.states |= writes


@pytest.mark.parametrize("seed", range(60))
def test_any_cache_size_completes_every_sequence_with_its_own_keys(seed):
    rng = np.random.default_rng(seed)
    config = SchedulerConfig(
        max_new_tokens=int(rng.integers(1, 150)),
        block_count=int(rng.choice([6, 10, 25, 1000])),
        max_num_seqs=int(rng.choice([2, 5, 256])),
        max_prefill_tokens=int(rng.choice([1, 300])),
        steps_per_sync=int(rng.choice([1, 16])),
        stop_ids={STOP_ID},
        long_rope_threshold=rng.choice([128, 150, np.inf]),
        cache_completions=bool(seed % 2),
    )
    if seed >= 30:
        config = replace(config, steps_per_sync=1, state_count=config.max_num_seqs + int(rng.choice([0, 1, 20])))
    sequences = make_sequences(rng.choice([1, 63, 64, 65, 128, 200], 4), 3, rng.choice([0, 100]))
    lengths = rng.integers(1, 200, (4, 3))
    scheduler = make_scheduler(config, sequences)
    run_scripted(scheduler, lengths, SimulatedCache(scheduler).run_step)
    assert scheduler.block_manager.count_free_blocks() == config.block_count
    for sequence, length in zip(sequences, lengths.flat, strict=True):
        assert sequence.token_ids == [*range(1, length), STOP_ID][: config.max_new_tokens]
        assert sequence.finish_reason == ("stop" if length <= config.max_new_tokens else "length")


def test_samples_share_the_full_blocks_of_their_prompt():
    scheduler = make_scheduler(SchedulerConfig(100, 1000, 256, 1), make_sequences([3 * BLOCK_SIZE + 5], 8))
    assert len(scheduler.schedule_prefill()) == 8
    assert 1000 - scheduler.block_manager.count_free_blocks() == 3 + 8


def test_cache_that_holds_every_sequence_admits_them_all():
    scheduler = make_scheduler(SchedulerConfig(20, 32, 256, 10**6), make_sequences([30] * 32, 1))
    assert len(scheduler.schedule_prefill()) == 32


@pytest.mark.parametrize("block_count, expected_cached_tokens", [(100, 199), (6, BLOCK_SIZE)])
def test_next_turn_reuses_the_blocks_that_were_not_evicted(block_count, expected_cached_tokens):
    first_turn, other = make_sequences([100, 4 * BLOCK_SIZE + 1], 1)
    config = SchedulerConfig(100, block_count, 1, 512, stop_ids={STOP_ID}, cache_completions=True)
    scheduler = make_scheduler(config, [first_turn, other])
    run_scripted(scheduler, np.array([[100], [2]]))

    history = np.append(first_turn.get_token_ids(), [7, 7])
    rewritten_history = np.append([8], history[1:])
    for prompt, expected in [(history, expected_cached_tokens), (rewritten_history, 0)]:
        scheduler.waiting.append(Sequence(Request(prompt, (0, 0)), uniforms=None))
        (next_turn,) = scheduler.schedule_prefill()
        assert next_turn.cached_token_count == expected
        scheduler.append_tokens(next_turn, [STOP_ID], [0.0])


def test_prefill_resumes_from_the_last_snapshot_of_a_recurrent_state():
    scheduler = Scheduler(SchedulerConfig(10, 100, 1, 512, stop_ids={STOP_ID}, cache_completions=True, state_count=20))

    def get_prefill_start(prompt):
        sequence = Sequence(Request(np.array(prompt), (0, 0)), uniforms=None)
        scheduler.waiting.append(sequence)
        run_scripted(scheduler, np.array([[3]]))
        return sequence.prefill_start

    system_prompt = [9] * 150
    # The second prompt shows where the system prompt ends, and the third gains from it.
    assert [get_prefill_start(system_prompt + [i] * 60) for i in (10, 11, 12)] == [0, 0, 2 * BLOCK_SIZE]
    prompt = system_prompt + [12] * 60
    assert get_prefill_start([*prompt, 1, 2, STOP_ID, 7]) == len(prompt) + 2
    assert get_prefill_start([*prompt[:-4], 7, 7]) == 3 * BLOCK_SIZE  # the template rewrote the last turn


def test_stop_condition_ends_a_sequence_between_two_syncs():
    config = SchedulerConfig(100, 1000, 256, 512, steps_per_sync=16, is_stopped=lambda ids: ids[-2:] == [4, 5])
    (sequence,) = make_sequences([3], 1)
    run_scripted(make_scheduler(config, [sequence]), np.array([[50]]))
    assert sequence.token_ids == [1, 2, 3, 4, 5]
    assert sequence.finish_reason == "stop"


@pytest.mark.parametrize("steps_per_sync", [1, 16])
def test_rollout_takes_few_more_steps_than_its_longest_completion(steps_per_sync):
    """32 prompts of 200 tokens x 8 completions of log-normal length, in a cache of 87,000 tokens."""
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(400), 0.8, (32, 8)), 1, 2048).astype(int)
    sequences = make_sequences([200] * 32, samples_per_prompt=8)
    config = SchedulerConfig(2048, 87_000 // BLOCK_SIZE, 256, 512, steps_per_sync, {STOP_ID})
    step_count = run_scripted(make_scheduler(config, sequences), lengths)
    assert [len(sequence.token_ids) for sequence in sequences] == lengths.ravel().tolist()
    assert step_count <= 1.5 * lengths.max()
