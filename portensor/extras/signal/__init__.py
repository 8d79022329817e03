"""Windows and the short-time Fourier transform, with the semantics of torch's."""

from .short_time import istft, stft
from .tapers import blackman_window, hamming_window, hann_window

__all__ = ["blackman_window", "hamming_window", "hann_window", "istft", "stft"]
