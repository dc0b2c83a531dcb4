"""Turns the user's example inputs, in the forms that people save them in, into feeds for a model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_acl_fusion.api.npz import read_array, read_inputs
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.runtime.signature import TensorSpec

Feeds = dict[str, np.ndarray]
_SUFFIXES = (".npy", ".npz")


def read_samples(source: Any, specs: Sequence[TensorSpec]) -> Iterator[Feeds]:
    """Yields the feeds of one run at a time, so that a large set is never in memory whole.

    `source` is a file, a folder, an array, a dict of arrays, or an iterable of those.
    """
    is_empty = True
    for label, arrays in _items(source, specs):
        try:
            matched = _match(arrays, specs)
            for feeds in itertools.chain.from_iterable(_split(one, specs) for one in matched):
                is_empty = False
                yield feeds
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
    if is_empty:
        raise InputError("there are no inputs in what was given")


def _items(source: Any, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, Feeds]]:
    is_one = isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "__array__")
    if not (is_one or isinstance(source, Iterable)):
        raise InputError(f"the inputs must be a path, arrays or an iterable of them, not {type(source).__name__}")
    for index, item in enumerate([source] if is_one else source):
        if isinstance(item, str | os.PathLike):
            for path in _files(Path(item)):
                yield str(path), {"": read_array(path)} if path.suffix.lower() == ".npy" else read_inputs(path)
            continue
        # A tuple is what a DataLoader gives: the inputs, and perhaps their labels.
        is_tuple = isinstance(item, list | tuple) and all(hasattr(x, "__array__") for x in item)
        if is_tuple and len(item) == len(specs):
            item = {spec.name: x for spec, x in zip(specs, item, strict=True)}
        named = item.items() if isinstance(item, Mapping) else enumerate(item) if is_tuple else [("", item)]
        try:
            arrays = {str(name): np.asarray(x) for name, x in named}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {index} is no array: {error}") from None
        yield f"input {index}", arrays


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(x for x in path.iterdir() if x.suffix.lower() in _SUFFIXES and not x.name.startswith("."))
    if not files:
        raise InputError(f"the folder {path} has no .npy or .npz files; save the preprocessed inputs with numpy.save")
    return files


def _batches(array: np.ndarray, spec: TensorSpec) -> Sequence[np.ndarray] | None:
    """The array as the inputs of one or more runs, or None if its shape does not fit."""
    if not spec.shape:
        return [array] if spec.accepts(array.shape) else list(array) if array.ndim == 1 else None
    batch = spec.shape[0] if isinstance(spec.shape[0], int) else 1
    if array.ndim == len(spec.shape) and batch and len(array) % batch == 0:
        # A free first axis is a batch only by convention, which holds for images.
        is_whole = spec.accepts(array.shape) and array.ndim < 4
        stack = array[None] if is_whole else array.reshape(len(array) // batch, batch, *array.shape[1:])
    else:
        stack = array[None, None] if array.ndim == len(spec.shape) - 1 else array
    return [stack[i, ...] for i in range(len(stack))] if spec.accepts(stack.shape[1:]) else None


def _describe(arrays: Feeds) -> str:
    return ", ".join(f"{name!r} of {x.shape}" if name else f"an array of {x.shape}" for name, x in arrays.items())


def _match(arrays: Feeds, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """By name, and otherwise by shape. For a model with one input, every array that fits holds samples."""
    others = {name: x for name, x in arrays.items() if name not in {spec.name for spec in specs}}
    chosen: dict[str, list[str]] = {}
    for spec in specs:
        given = {spec.name: arrays[spec.name]} if spec.name in arrays else others
        chosen[spec.name] = [name for name, x in given.items() if _batches(x, spec) is not None]
        if not chosen[spec.name]:
            moved = [np.moveaxis(x, -1, -3) for x in given.values() if x.ndim >= 3]
            hint = "; move the channels before the height and width" * any(_batches(x, spec) for x in moved)
            wanted = f"the input {spec.name!r} has the shape {spec.shape_text}"
            raise InputError(f"{wanted}, and this holds {_describe(given) or 'nothing for it'}{hint}")
    if len(specs) == 1:
        # Labels have the shape of a vector without its batch axis.
        names = chosen[specs[0].name]
        rank = max(arrays[name].ndim for name in names)
        return [{specs[0].name: arrays[name]} for name in names if arrays[name].ndim >= min(rank, 2)]
    if len({names[0] for names in chosen.values()}) < len(specs) or any(names[1:] for names in chosen.values()):
        raise InputError(f"the shapes do not tell which array is which input; name the arrays {list(chosen)}")
    return [{name: arrays[names[0]] for name, names in chosen.items()}]


def _converted(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"the values for {spec.name!r} are {array.dtype}, not real numbers")
    if spec.numpy_dtype.kind == "f" and array.dtype == np.uint8:
        raise InputError(f"{spec.name!r} is {spec.dtype}, and these are uint8 pixels; preprocess them as for a run")
    with np.errstate(all="ignore"):
        result = np.array(array, spec.dtype, order="C")
    if not np.isfinite(result).all():
        raise InputError(f"the values for {spec.name!r} include NaN or infinity")
    if spec.numpy_dtype.kind != "f" and not np.array_equal(result, array):
        raise InputError(f"{spec.name!r} is {spec.dtype}, which cannot hold these {array.dtype} values")
    return result


def _split(arrays: Feeds, specs: Sequence[TensorSpec]) -> Iterator[Feeds]:
    runs = {spec: _batches(arrays[spec.name], spec) or [] for spec in specs}
    counts = {len(batches) for batches in runs.values()}
    if len(counts) > 1 and all(spec.accepts(arrays[spec.name].shape) for spec in specs):
        runs, counts = {spec: [arrays[spec.name]] for spec in specs}, {1}
    if len(counts) > 1:
        raise InputError(f"the arrays hold different numbers of inputs: {_describe(arrays)}")
    for index in range(counts.pop() if counts else 1):
        yield {spec.name: _converted(batches[index], spec) for spec, batches in runs.items()}
