"""What to tell a user whose call of torch has no derivative."""

import difflib
import inspect

from ..aliases.torch import spellings
from .torch_functions import TORCH_FUNCTIONS, TORCH_INSTEAD, TorchFunction

_OTHERS = {
    "topk kthvalue": "pt.top_k",
    "max min aminmax": "torch.amax or torch.amin, or pt.top_k for the indices too",
    "sort msort": "xp.sort, with xp = pt.array_namespace(x)",
    "median": "pt.median",
    "cummax cummin": "pt.cumulative_max or pt.cumulative_min",
    "split_with_sizes tensor_split": "torch.split or pt.split",
    "scatter scatter_add scatter_reduce": "pt.scatter_along_axis",
    "index_add index_copy index_put index_reduce": "pt.scatter",
    "var_mean std_mean": "pt.moments",
    "narrow select": "a slice",
    "addmm baddbmm addmv": "a + b @ c",
    "stft istft": "pt.signal.stft or pt.signal.istft",
    "linalg_lu linalg_lu_factor": "pt.lu",
    "fmod": "pt.fmod",
    ".unfold": "pt.sliding_window",
    "linalg_lstsq": "pt.lstsq",
    "linalg_cholesky_ex": "torch.linalg.cholesky, and validate_args=False for a distribution",
    "corrcoef": "pt.cov, divided by the roots of its diagonal",
    "kron": "pt.einsum('ij,kl->ikjl', a, b), reshaped",
    "lerp": "start + weight * (end - start)",
    "nan_to_num": "torch.where with torch.isfinite",
    "block_diag": "torch.cat, with blocks of zeros",
    "trapezoid trapz": "(torch.diff(x) * (y[1:] + y[:-1]) / 2).sum()",
    "logcumsumexp": "pt.scan with torch.logaddexp",
    "sinc special_sinc": "torch.sin(pi * x) / (pi * x), away from 0",
    "special_erfcx": "torch.exp(x * x + torch.special.log_ndtr(-x * 2**0.5)) * 2",
}
_INSTEAD = {name: instead for names, instead in _OTHERS.items() for name in names.split()}


def limits(entry: TorchFunction) -> str:
    """Return what a restatement's docstring says that it does not cover."""
    return " ".join((inspect.getdoc(entry.function) or "").replace("``", "`").split())


def _spelled(name: str) -> str:
    """Return a name as a program writes it."""
    if "." in name:
        return f"x{name}" if name[0] == "." else name
    return "torch." + name.replace("linalg_", "linalg.").replace("fft_", "fft.")


def torch_advice(name: str) -> str:
    """Return a sentence that names the nearest thing that works, or nothing."""
    bare = name.strip("._").removesuffix("_with_indices")
    own = "torch." + bare.replace("special_", "special.")
    tried = [f".{bare}", own] if name[0] == "." else [f"F.{bare}", own]
    if instead := TORCH_INSTEAD.get(tried[0]) or _INSTEAD.get(bare) or _INSTEAD.get(name):
        return f"Use {instead.replace('`', '')} instead. "
    for entry in filter(None, map(TORCH_FUNCTIONS.get, tried)):
        usual = "on tensors of one floating dtype, outside autocast, and without deprecated options"
        return f"{_spelled(entry.name)} works {usual}. {limits(entry).replace('`', '')}".rstrip() + " "
    known = {each.rpartition(".")[2]: each for each in (*spellings(), *TORCH_FUNCTIONS)}
    if bare in known:
        return f"{_spelled(known[bare])} works with the arguments that the array API standard gives it. "
    close = [_spelled(known[each]) for each in difflib.get_close_matches(bare, known, 3, 0.7)]
    return f"The nearest names that work are {', '.join(close)}. " if close else ""
