"""What to write in place of a PyTorch tensor's methods, for the errors that they cause."""

from __future__ import annotations

import re
import traceback

import numpy as np

NUMPYS_NAMES = {"dim": "axis", "keepdim": "keepdims"}
_LIBRARY = re.compile(r"(tapes|numpy)\.")

_INSTEAD = {
    "x.reshape(...)": "view view_as reshape_as unflatten",
    "x[:, None] or np.expand_dims(x, axis)": "unsqueeze",
    "x itself": "contiguous cpu cuda",
    "x.astype(dtype), and train(job, device=...) for a device": "to type type_as device",
    "x.astype(dtype)": "float double half long int bool",
    "tapes.stop_gradient(x)": "detach numpy",
    "x.copy()": "clone",
    "x.ndim": "dim",
    "x.size": "numel",
    "x.T": "t",
    "x.transpose(...)": "permute",
    "np.broadcast_to(x, shape)": "expand expand_as",
    "np.repeat(x, count, axis)": "repeat_interleave",
    "np.split(x, sections, axis)": "chunk split",
    "np.unstack(x, axis=axis)": "unbind",
    "np.take_along_axis(x, ids, axis)": "gather",
    "np.take(x, ids, axis)": "index_select",
    "np.where(mask, value, x)": "masked_fill masked_fill_",
    "np.clip(x, low, high)": "clamp clamp_ clamp_min clamp_max",
    "np.linalg.norm(x)": "norm",
    "x @ y": "matmul mm bmm",
    "an operator": "add sub mul div pow neg eq ne lt le gt ge add_ sub_ mul_ div_",
    "np.{}(x)": "abs exp log log1p sqrt square sin cos tanh sign floor ceil flip roll tril triu",
    "tapes.nn.{}(x)": "relu sigmoid softmax log_softmax",
    "tapes.nn.{}(x, dim)": "logsumexp",
    "np.argsort(x)": "topk",
    "np.zeros(shape, x.dtype) or np.ones": "new_zeros new_ones",
    "weight.data = array": "copy_",
    "tapes.nn.init, or weight.data = array": "fill_ zero_ normal_ uniform_",
    "weight.is_trainable, or module.freeze()": "requires_grad requires_grad_",
    "tapes.grad(function)(model)": "grad",
}
INSTEAD = {name: fix.format(name) for fix, names in _INSTEAD.items() for name in names.split()}

INSTEAD_ON_MODULES = {
    "parameters": "named_weights().values()",
    "named_parameters": "named_weights().items()",
    "modules": "named_modules().values()",
    "named_children": "children(), or named_modules()",
    "requires_grad_": "freeze()",
    **dict.fromkeys(["to", "cuda", "cpu"], "train(job, device=...), and dtype= on each layer"),
}

# Arrays have members of these names, which take other arguments: what they say, and the fix.
_MISUSES = {
    "view": (r"data ?type|view\(\)|sub-type of ndarray|Tuple must|tuple", INSTEAD["view"]),
    "size": (r"'int' object is not callable", "x.shape[axis]"),
    "flatten": (
        r"order must be|flatten\(\)|ravel\(\)|start_dim",
        "x.reshape(len(x), -1), or the like",
    ),
    "transpose": (r"axes don't match", "np.swapaxes(x, first, second)"),
    "repeat": (r"repeat\(\) takes", "np.tile(x, counts)"),
}


def advice(name: str, fix: str) -> str:
    return f" Values here are NumPy's, not tensors: for PyTorch's .{name}, use {fix}."


def explain(error: Exception) -> None:
    """Add the fix to the message of an error that comes from treating an array as a tensor."""
    message, addition = str(error), ""
    if isinstance(error, AttributeError):
        if isinstance(error.obj, np.ndarray | np.generic) and error.name in INSTEAD:
            addition = advice(error.name, INSTEAD[error.name])
    elif isinstance(error, TypeError | ValueError):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        theirs = (f for f in frames[::-1] if not _LIBRARY.match(f.f_globals.get("__name__", "")))
        used = next((frame.f_code.co_names for frame in theirs), ())
        for name, (symptom, fix) in _MISUSES.items():
            if name in used and re.search(symptom, message):
                addition = advice(name, fix)
        if found := re.search(r"unexpected keyword argument '(dim|keepdim)'", message):
            addition = f" NumPy's name for it is {NUMPYS_NAMES[found[1]]}=."
    if addition and addition not in message and error.args == (message,):
        error.args = (f"{message.rstrip('.')}.{addition}",)
