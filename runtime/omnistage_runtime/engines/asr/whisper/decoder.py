"""Decodes a batch of windows token by token, with a static KV cache.

Each window has a row of every tensor here. Choosing a token, with Whisper's timestamp rules and
sampling, happens on the device, so a step is one CUDA graph and the host waits only once for
several steps. The rows in use are always the first ones, so a step works on a slice.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from omnistage_runtime.engines.asr.jobs import Job
from omnistage_runtime.engines.asr.whisper.network import WhisperNetwork, attend_causally
from omnistage_runtime.engines.asr.whisper.vocabulary import Vocabulary
from omnistage_runtime.inference.cuda_graphs import CudaGraphRunner, TensorFunction

STEPS_PER_SYNC = 8
GREEDY_BELOW = 1e-3


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    logprobs: list[float]
    """One for each token, and one more if the model ended the text."""
    temperature: float

    @property
    def logprob(self) -> float:
        return sum(self.logprobs)

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


@dataclass(frozen=True, kw_only=True)
class Generation:
    prefix: list[int]
    max_length: int
    """Counts the prefix too."""
    timestamps: bool
    temperature: float
    seed: int


class DecodeJob(Job[Hypothesis]):
    def __init__(self, encoded: Tensor, generation: Generation, delay: float) -> None:
        super().__init__(delay)
        self.encoded, self.generation = encoded, generation


def row_bytes(network: WhisperNetwork) -> int:
    config = network.config
    positions = config.max_source_positions + config.max_target_positions
    return int(2 * config.decoder_layers * positions * config.d_model * network.dtype.itemsize)


class BatchDecoder:
    def __init__(self, network: WhisperNetwork, vocabulary: Vocabulary, rows: int) -> None:
        config, device = network.config, network.device
        self.rows = rows
        self.jobs: list[DecodeJob] = []
        """The job in each row."""
        self._network, self._vocabulary, self._device = network, vocabulary, device
        self._on_cpu = device.type == "cpu"
        self._width = width = config.max_target_positions

        def cache(positions: int) -> list[Tensor]:
            """Each layer's keys and values. On a CPU, a row takes memory only once it is used."""
            heads = config.decoder_attention_heads
            shape = rows, 2, heads, positions, config.d_model // heads
            make = torch.empty if self._on_cpu else torch.zeros
            layers = range(config.decoder_layers)
            return [make(shape, dtype=network.dtype, device=device) for _ in layers]

        self._text_kv, self._audio_kv = cache(width), cache(config.max_source_positions)
        self._tokens = torch.zeros(rows, width + 1, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(rows, width + 1, device=device)
        self._draws = torch.zeros(rows, width + 1, device=device)
        """A uniform number for each position, so that sampling depends on the seed alone."""
        self._temperature = torch.zeros(rows, 1, device=device)
        self._counters = torch.ones(rows, 6, dtype=torch.long, device=device)
        """Each row's length, prefix length, maximum length, whether it has timestamps, its latest
        timestamp or 0, and whether it is done."""
        self._frames = torch.ones(rows, 1, dtype=torch.long, device=device)
        """How many frames of audio each row has. Only on a CPU may that be fewer than all."""

        self._ids = torch.arange(vocabulary.size, device=device)
        self._positions = torch.arange(max(width, config.max_source_positions), device=device)
        self._row_ids = torch.arange(rows, device=device)
        self._suppressed = (self._ids > vocabulary.end) & (self._ids < vocabulary.first_timestamp)
        self._suppressed[[t for t in vocabulary.suppressed if t < vocabulary.size]] = True

        self._sizes = sorted({rows, *(n for n in (1, 2, 4, *range(8, rows, 8)) if n < rows)})
        self._steps: dict[bool, TensorFunction] = {}
        """The step with and without sampling, which takes several passes over the vocabulary."""
        for samples in (False, True):
            self._steps[samples] = partial(self._step, samples=samples)
            if device.type == "cuda":
                self._steps[samples] = CudaGraphRunner(self._steps[samples], device)
                for size in reversed(self._sizes):  # every row is done, so a step changes nothing
                    self._steps[samples](self._row_ids[:size])

    def keep_only(self, jobs: Collection[DecodeJob]) -> None:
        """Frees the other jobs' rows, and moves the last rows into the gaps."""
        state = self._tokens, self._logprobs, self._draws, self._temperature, self._counters
        for row in reversed(range(len(self.jobs))):
            if self.jobs[row] not in jobs:
                moved, last = self.jobs.pop(), len(self.jobs)
                if row < last:
                    self.jobs[row] = moved
                    for tensor in (*state, self._frames, *self._text_kv, *self._audio_kv):
                        tensor[row] = tensor[last]
                self._counters[last] = 1

    def admit(self, jobs: Sequence[DecodeJob]) -> None:
        """Gives each job a row, and prefills all of its prefix but the last token."""
        rows = slice(len(self.jobs), len(self.jobs) + len(jobs))
        generations = [job.generation for job in jobs]
        tokens = np.zeros((len(jobs), self._width + 1), np.int64)
        for row, each in zip(tokens, generations, strict=True):
            row[: len(each.prefix)] = each.prefix
        draws = [np.random.default_rng(g.seed % 2**63).random(self._width + 1) for g in generations]
        self._tokens[rows] = torch.from_numpy(tokens)
        self._draws[rows] = torch.from_numpy(np.array(draws, np.float32))
        self._temperature[rows] = torch.tensor([[float(g.temperature)] for g in generations])
        self._counters[rows] = torch.tensor(
            [(len(g.prefix), len(g.prefix), g.max_length, g.timestamps, 0, 0) for g in generations]
        )
        self.jobs += jobs
        count = max(1, *(len(each.prefix) - 1 for each in generations))
        self._frames[rows] = torch.tensor([[len(job.encoded)] for job in jobs])
        encoded = pad_sequence([job.encoded for job in jobs], batch_first=True)
        frames, audible = self._audible(rows)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cache = self._text_kv[layer][rows].zero_()  # a mask does not hide a stale NaN
            cache[:, 0, :, :count], cache[:, 1, :, :count] = keys, values
            return attend_causally(layer, queries, keys, values)

        def listen(layer: int, queries: Tensor) -> Tensor:
            cache = self._audio_kv[layer][rows]
            cache[:, :, :, frames:] = 0
            cache = cache[:, :, :, :frames]
            cache[:, 0], cache[:, 1] = self._network.cross_kv(layer, encoded)
            return scaled_dot_product_attention(queries, cache[:, 0], cache[:, 1], audible)

        self._network.decode(self._tokens[rows, :count], self._positions[:count], attend, listen)

    def advance(self) -> dict[DecodeJob, Hypothesis]:
        """Runs a few steps, and returns the results of the jobs that ended."""
        count = len(self.jobs)
        size = count if self._on_cpu else next(n for n in self._sizes if n >= count)
        step = self._steps[any(job.generation.temperature >= GREEDY_BELOW for job in self.jobs)]
        rows = self._row_ids[:size]
        for _ in range(STEPS_PER_SYNC):
            step(rows)
            if self._on_cpu and self._counters[:count, -1].any():
                break
        results = {}
        for row, (length, begin, *_, done) in enumerate(self._counters[:count].tolist()):
            if done:
                job, tokens = self.jobs[row], self._tokens[row, begin:length].tolist()
                results[job] = Hypothesis(
                    [token for token in tokens if token != self._vocabulary.end],
                    self._logprobs[row, begin:length].tolist(),
                    job.generation.temperature,
                )
        self.keep_only(set(self.jobs).difference(results))
        return results

    def _step(self, rows: Tensor, *, samples: bool) -> Sequence[Tensor]:
        """Appends a token to each of the first rows that is not done."""
        count, vocabulary = len(rows), self._vocabulary
        length, begin, limit, timed, stamp, done = self._counters[:count, :, None].unbind(1)
        tokens, position = self._tokens[:count], length - 1
        span = int(length.max()) if self._on_cpu else self._width
        visible = torch.where(self._positions[:span] <= position, 0, -torch.inf)
        visible = visible.to(self._network.dtype)[:, None, None]
        frames, audible = self._audible(slice(count))

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cache = self._text_kv[layer][:count]
            cache[rows, :, :, position[:, 0]] = torch.stack([keys[:, :, 0], values[:, :, 0]], 1)
            seen = cache[:, :, :, :span]
            return scaled_dot_product_attention(queries, seen[:, 0], seen[:, 1], visible)

        def listen(layer: int, queries: Tensor) -> Tensor:
            cache = self._audio_kv[layer][:count, :, :, :frames]
            return scaled_dot_product_attention(queries, cache[:, 0], cache[:, 1], audible)

        last, before = tokens.gather(1, position), tokens.gather(1, (position - 1).clamp(min=0))
        logits = self._network.logits(self._network.decode(last, position, attend, listen)[:, 0])
        logits = self._constrain(logits, last, before, length - begin, timed.bool(), stamp)
        logprobs = logits.log_softmax(-1)
        token = logprobs.argmax(-1, True)
        if samples:
            token = self._sample(logprobs, self._draws[:count].gather(1, length - begin), token)

        # A row that is done writes beyond its length, where nothing reads.
        tokens.scatter_(1, length, token)
        self._logprobs[:count].scatter_(1, length, logprobs.gather(1, token))
        stamp.copy_(torch.where(token >= vocabulary.first_timestamp, token, stamp))
        length.add_(1 - done)
        done.copy_(done.bool() | (token == vocabulary.end) | (length >= limit))
        return ()

    def _audible(self, rows: slice) -> tuple[int, Tensor | None]:
        """Returns how many frames the rows attend to, and a mask if some rows have fewer."""
        if not self._on_cpu:
            return self._network.config.max_source_positions, None
        frames = self._frames[rows]
        mask = (self._positions[: int(frames.max())] < frames)[:, None, None]
        return mask.shape[-1], None if mask.all() else mask

    def _constrain(
        self,
        logits: Tensor,
        last: Tensor,
        before: Tensor,
        generated: Tensor,
        timed: Tensor,
        stamp: Tensor,
    ) -> Tensor:
        """Applies Whisper's rules: timestamps open the text, come in pairs and never go back."""
        ids, end, first = self._ids, self._vocabulary.end, self._vocabulary.first_timestamp
        at_start, after_stamp = generated == 0, (generated > 0) & (last >= first)
        opened = after_stamp & ((generated < 2) | (before >= first))
        closed = after_stamp & ~opened
        lowest = torch.where(timed & at_start, first, torch.where(timed & closed, end, 0))
        latest = torch.where(at_start, first + self._vocabulary.max_initial_timestamp, len(ids))
        highest = torch.where(~timed | opened, first - 1, latest)
        earlier = (ids >= first) & (ids < stamp + (~closed).long())
        banned = self._suppressed | (ids < lowest) | (ids > highest) | earlier
        logits = logits.masked_fill(banned, -torch.inf)
        # If all timestamps together are likelier than any other token, a timestamp comes next.
        stamps, best = logits[:, first:].logsumexp(-1, True), logits[:, :first].amax(-1, True)
        return logits.masked_fill((stamps > best) & (ids < first), -torch.inf)

    def _sample(self, logprobs: Tensor, draws: Tensor, greedy: Tensor) -> Tensor:
        temperature = self._temperature[: len(logprobs)]
        samples = temperature >= GREEDY_BELOW
        totals = (logprobs / temperature.clamp(min=GREEDY_BELOW)).softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
        drawn = drawn.clamp(max=len(self._ids) - 1)
        return torch.where(samples & logprobs.gather(1, drawn).isfinite(), drawn, greedy)
