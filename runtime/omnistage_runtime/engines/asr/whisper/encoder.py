"""Whisper's encoder, over clips of any lengths that are packed end to end into one pass.

Detecting the language gives it many short clips between the full windows. Packed, they need no
padding to each other's lengths, and a pass has one of a few sizes. So on a GPU the whole pass, from
samples to the language's logits, is one CUDA graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from omnistage_runtime.engines.asr.whisper.network import (
    WhisperNetwork,
    attend_causally,
    feed_forward,
    merge_heads,
    project_qkv,
)
from omnistage_runtime.engines.asr.whisper.vocabulary import Vocabulary
from omnistage_runtime.inference.cuda_graphs import CudaGraphRunner
from omnistage_runtime.inference.devices import to_host

GAP_FRAMES = 2
"""The frames between two clips' samples, so that no FFT and no convolution reads both."""
BUCKET_FRAMES, CLIPS_PER_BUCKET = 500, 4
"""On an accelerator, a pass is padded to a multiple of this many frames, and of this many clips."""
MIN_CLIP_FRAMES = BUCKET_FRAMES // CLIPS_PER_BUCKET
"""A shorter clip takes as much of a pass as one of this length."""


@dataclass(frozen=True)
class Encoding:
    frames: Tensor
    no_speech: float
    language_logits: np.ndarray
    """In the order of `Vocabulary.languages`."""


class WhisperEncoder:
    def __init__(
        self, network: WhisperNetwork, extractor: Any, vocabulary: Vocabulary, max_frames: int
    ) -> None:
        """`max_frames` is the size of the largest pass, and a multiple of `BUCKET_FRAMES`."""
        self._network, self._vocabulary, device = network, vocabulary, network.device
        self._window = torch.hann_window(extractor.n_fft, device=device)
        self._filters = torch.tensor(extractor.mel_filters.T, device=device).float()
        languages = list(vocabulary.languages.values())
        self._languages = torch.tensor(languages, dtype=torch.long, device=device)
        self._padded = device.type != "cpu"
        self._encoded = network.encoder.layer_norm.weight.new_empty(
            max_frames, network.config.d_model
        )
        """Every pass writes here, so that no graph holds an output of its own."""
        most = max_frames + GAP_FRAMES * max_frames // MIN_CLIP_FRAMES
        self._samples = torch.zeros(most * network.frame_samples, pin_memory=device.type == "cuda")
        self._graphs = CudaGraphRunner(self._forward, device) if _has_flash(network) else None

    def capture(self) -> None:
        """Captures the largest pass first, so that the others fit in its memory pool."""
        for size in range(len(self._encoded), 0, -BUCKET_FRAMES) if self._graphs else ():
            count = size // BUCKET_FRAMES
            self.encode([np.zeros(0, np.float32)] * count, [BUCKET_FRAMES] * count)

    def encode(self, clips: Sequence[np.ndarray], frames: Sequence[int]) -> list[Encoding]:
        """Encodes each clip as if it were alone, and padded with silence to its frames."""
        inputs = self._pack(clips, frames)
        if self._graphs:
            (summary,) = self._graphs(*inputs)
        else:
            (summary,) = self._forward(*(x.to(self._network.device) for x in inputs), frames=frames)
        # The next pass overwrites the frames, so they are copied.
        encoded = [x.clone() for x in self._encoded[: sum(frames)].split_with_sizes(frames)]
        rows = to_host(summary[: len(clips)]).numpy()
        return [Encoding(x, float(row[0]), row[1:]) for x, row in zip(encoded, rows, strict=True)]

    def _pack(self, clips: Sequence[np.ndarray], frames: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the samples, and each clip's number of frames. Padding clips have none."""
        size, rows = sum(frames), len(frames)
        if self._padded:
            buckets = -(-sum(max(count, MIN_CLIP_FRAMES) for count in frames) // BUCKET_FRAMES)
            size, rows = buckets * BUCKET_FRAMES, buckets * CLIPS_PER_BUCKET
        step, margin = self._network.frame_samples, len(self._window) // 2
        # What an earlier pass left in the gaps and the padding is masked.
        packed, start = self._samples[: (size + GAP_FRAMES * rows) * step], 0
        samples = packed.numpy()
        for clip, count in zip(clips, frames, strict=True):
            own = samples[start : start + count * step + 2 * margin]
            heard = clip[: count * step]
            own[margin : margin + len(heard)], own[margin + len(heard) :] = heard, 0
            # The margins mirror the clip, as in a centred STFT.
            own[:margin] = own[2 * margin : margin : -1]
            own[-margin:] = own[-margin - 2 : -2 * margin - 2 : -1]
            start += (count + GAP_FRAMES) * step
        lengths = np.array([*frames, *[0] * (rows - len(frames))])
        return packed, torch.from_numpy(lengths)

    def _forward(
        self, samples: Tensor, lengths: Tensor, *, frames: Sequence[int] = ()
    ) -> Sequence[Tensor]:
        """Returns a row for each clip: the probability of no speech, and each language's logit.

        `frames` holds the same lengths on the host, for attention that runs clip by clip. Without
        it, FlashAttention reads the lengths on the device, so the pass can be captured.
        """
        network, encoder = self._network, self._network.encoder
        size = len(samples) // network.frame_samples - GAP_FRAMES * len(lengths)
        ends, indexes = lengths.cumsum(0), torch.arange(size, device=samples.device)
        # The clip that each frame belongs to. For padding, it is the number of clips.
        owners = torch.searchsorted(ends, indexes, right=True)
        bounds = pad(ends, (1, 0))
        positions = (indexes - bounds[owners]).clamp(max=len(encoder.embed_positions.weight) - 1)
        hidden = self._convolve(samples, ends)[indexes + GAP_FRAMES * owners]
        hidden = (hidden + encoder.embed_positions.weight[positions])[None]
        attend: Callable[..., Tensor] = partial(_attend_each, frames)
        if not frames:
            attend = partial(_attend_packed, bounds.int(), network.config.max_source_positions)
        for layer in encoder.layers:
            qkv = project_qkv(layer.self_attn, layer.self_attn_layer_norm(hidden))
            hidden = hidden + merge_heads(layer.self_attn, attend(*qkv))
            hidden = hidden + feed_forward(layer, hidden)
        # A mask does not hide a NaN, whether it is the padding's or another clip's.
        encoded = torch.nan_to_num(encoder.layer_norm(hidden[0]), 0, 0, 0, out=self._encoded[:size])
        others = owners != torch.arange(len(lengths), device=samples.device)[:, None]
        logits = self._first_logits(encoded, others)
        no_speech = logits.softmax(-1)[:, self._vocabulary.no_speech, None]
        return (torch.cat([no_speech, logits[:, self._languages]], 1),)

    def _convolve(self, samples: Tensor, ends: Tensor) -> Tensor:
        """Returns the first layer's input for all frames, with those in the gaps."""
        encoder, hop = self._network.encoder, self._network.frame_samples // 2
        size = len(self._window)
        spectra = pad(samples, (0, size - hop)).stft(
            size, hop, window=self._window, center=False, return_complex=True
        )
        mel = (self._filters @ spectra.abs().square()).clamp(min=1e-10).log10()
        # There are two mel frames for each of the encoder's.
        indexes = torch.arange(mel.shape[1], device=mel.device) // 2
        ends = ends + GAP_FRAMES * torch.arange(len(ends), device=mel.device)
        owners = torch.searchsorted(ends + GAP_FRAMES, indexes, right=True).clamp(max=len(ends) - 1)
        heard = indexes < ends[owners]
        loudest = mel.new_full(ends.shape, -torch.inf)
        loudest.scatter_reduce_(0, owners, mel.amax(0).where(heard, -torch.inf), "amax")
        mel = ((torch.maximum(mel, loudest[owners] - 8) + 4) / 4).to(self._network.dtype)
        hidden = gelu(encoder.conv1(mel.where(heard, 0))).where(heard, 0)
        return gelu(encoder.conv2(hidden)).T.contiguous()

    def _first_logits(self, encoded: Tensor, others: Tensor) -> Tensor:
        """Returns each clip's logits after the first token. `others` marks other clips' frames.

        There is one query for each head, so it is multiplied into the projections' weights. That
        costs far less than projecting every frame to its key and value.
        """
        network = self._network

        def listen(layer: int, queries: Tensor) -> Tensor:
            attention = network.decoder.layers[layer].encoder_attn
            heads, size = queries.shape[1], queries.shape[3]
            keys, values = (
                each.weight.view(heads, size, -1) for each in (attention.k_proj, attention.v_proj)
            )
            probes = torch.einsum("rhs,hsd->rhd", queries[:, :, 0] * size**-0.5, keys)
            scores = (probes.contiguous() @ encoded.T).masked_fill_(others[:, None], -torch.inf)
            mixed = torch.einsum("rhd,hsd->rhs", scores.softmax(-1) @ encoded, values)
            output: Tensor = mixed + attention.v_proj.bias.view(heads, size)
            return output[:, :, None]

        tokens = torch.full((len(others), 1), self._vocabulary.start, device=network.device)
        hidden = network.decode(tokens, torch.zeros_like(tokens), attend_causally, listen)
        return network.logits(hidden[:, 0])


def _has_flash(network: WhisperNetwork) -> bool:
    """Whether FlashAttention runs here. It takes the clips' bounds from the device."""
    is_half = network.dtype in (torch.float16, torch.bfloat16)
    is_nvidia = network.device.type == "cuda" and torch.version.cuda is not None
    return is_half and is_nvidia and torch.cuda.get_device_capability(network.device) >= (8, 0)


def _attend_packed(bounds: Tensor, longest: int, *qkv: Tensor) -> Tensor:
    tokens_first = (each[0].transpose(0, 1) for each in qkv)
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *tokens_first, bounds, bounds, longest, longest, 0.0, False, False
    )[0]
    return output.transpose(0, 1)[None]


def _attend_each(frames: Sequence[int], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    output, start = torch.empty_like(queries), 0
    for count in frames:
        own = np.s_[:, :, start : start + count]
        output[own] = scaled_dot_product_attention(queries[own], keys[own], values[own])
        start += count
    return output
