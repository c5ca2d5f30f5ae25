"""Records what a nested value holds, to detect whether a call changed it and to restore it.

pickle traverses the value, because it can look inside nearly every object. Tensors and arrays are
left out of the pickle and kept by reference, so that they can be restored in place.
"""

import io
import pickle
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchlib.values.reach import reach

Array = Any  # a torch tensor or a NumPy array

COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_KEPT_AS_THEY_ARE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
# An input or an output above this size is copied as rarely as possible.
HUGE_BYTES = 512 << 20
# Smaller data gets a plain CRC.
_MIN_SUMMED_BYTES = 1 << 22
# The width of the table in `_checksum`. It is odd, so that flipping every sign changes the sums,
# and prime, so that it is unlikely to match the length of a tensor's rows.
_TABLE_WIDTH = 1021


def is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not torch.nn.parameter.is_lazy(value)  # a lazy parameter has no values yet
    return type(value) is np.ndarray and value.dtype != object


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    is_plain = type(tensor.detach()) is torch.Tensor
    return tensor.layout == torch.strided and is_plain and not is_special


def _layout(array: Array) -> tuple[Any, ...]:
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype
    if not is_dense(array):
        return array.layout, array.dtype, None if array.is_nested else array.shape
    return array.shape, array.stride(), array.dtype, array.requires_grad


def _gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def version_of(array: Array) -> int | None:
    """Return torch's count of the in-place writes to a tensor, or None if there is no count."""
    is_counted = isinstance(array, torch.Tensor) and not array.is_inference()
    return array._version if is_counted else None


def _checksum(flat_bytes: Any) -> int:
    """Return a checksum of a flat array of bytes.

    Large data is first viewed as a table and summed by rows and by columns, which is much quicker
    than a CRC. A changed word alters both sums, and a moved word at least one of them. Data on a
    GPU is summed there.
    """
    if len(flat_bytes) < _MIN_SUMMED_BYTES:
        return zlib.crc32(_on_host(flat_bytes))
    end = len(flat_bytes) - len(flat_bytes) % (8 * _TABLE_WIDTH)
    if torch.is_tensor(flat_bytes) and flat_bytes.is_cuda and flat_bytes.storage_offset() % 8 == 0:
        table = flat_bytes[:end].view(torch.int64).reshape(-1, _TABLE_WIDTH)
    else:
        flat_bytes = _on_host(flat_bytes)
        table = flat_bytes[:end].view(np.int64).reshape(-1, _TABLE_WIDTH)
    return zlib.crc32(b"".join(map(_on_host, [table.sum(0), table.sum(1), flat_bytes[end:]])))


def _on_host(array: Array) -> Any:
    """Convert to a NumPy array. Unlike `Tensor.numpy`, this leaves the tensor resizable."""
    return np.from_dlpack(array.cpu()) if torch.is_tensor(array) else array


def digest(array: Array) -> tuple[Any, ...]:
    """Return the array's layout, and checksums of its values and of its gradient."""
    if isinstance(array, np.ndarray):
        return _layout(array), _checksum(array.ravel("K").view(np.uint8))
    tensor, gradient = _without_subclass(array.detach()), _gradient(array)
    if is_dense(tensor):
        # With their axes in memory order, most tensors can be flattened without a copy.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        flat = tensor.resolve_conj().resolve_neg().permute(order).contiguous().flatten()
        values: Any = _checksum(flat.as_strided(flat.shape, [1]).view(torch.uint8))
    elif tensor.is_sparse:
        values = digest(tensor._values()), digest(tensor._indices())
    elif tensor.layout in COMPRESSED_LAYOUTS:
        by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = tensor.col_indices() if by_rows else tensor.row_indices()
        values = digest(tensor.values()), digest(indices)
    elif tensor.is_inference() and type(tensor) is torch.Tensor and not tensor.is_meta:
        values = [digest(part) for part in _dense_parts(tensor)]  # it has no version counter
    else:
        values = version_of(tensor)
    return _layout(array), values, None if gradient is None else digest(gradient)


def _without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor, if the subclass stores its values as one does. torchvision's do."""
    kind = type(tensor)
    if kind is torch.Tensor or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    return tensor.as_subclass(torch.Tensor) if tensor.layout == torch.strided else tensor


def _is_opaque(tensor: torch.Tensor) -> bool:
    """Return whether `digest` may have only the tensor's version, and not its values."""
    is_wrapper = type(_without_subclass(tensor.detach())) is not torch.Tensor
    return is_wrapper or tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized


def _dense_parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    if tensor.is_nested:
        return tensor.unbind()
    return [tensor.int_repr() if tensor.is_quantized else tensor.to_dense()]


def overwrite(target: Array, source: Array) -> None:
    """Copy values in place. This raises a tensor's version, so that a correct cache notices."""
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(source)


def stop_gradients(tensor: torch.Tensor) -> None:
    if not tensor.is_leaf:
        tensor.detach_()  # torch refuses this for a view
    elif tensor.requires_grad:
        tensor.requires_grad_(False)


def copy_of(array: Array) -> Array:
    return array.copy("K") if isinstance(array, np.ndarray) else array.detach().clone()


def _spare_copy(array: Array) -> Array:
    """Return a copy of the array. A huge tensor is copied to the host, to save GPU memory."""
    is_huge = torch.is_tensor(array) and is_dense(array) and array.nbytes > HUGE_BYTES
    return array.detach().to("cpu", copy=True) if is_huge else copy_of(array)


def _reference(index: int) -> Any:
    """Stand in the pickle for an object that was left out. `_Rebuilder` replaces this function."""
    raise NotImplementedError


def _reduce(value: Any) -> Any:
    return value.__reduce_ex__(4)


class _Walker(pickle.Pickler):
    """Pickles a value, but puts its arrays and its unpicklable parts into `left_out`."""

    def __init__(self, file: io.BytesIO, take_apart: Callable[[Any], Any] = _reduce) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._take_apart = take_apart
        self.left_out: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _reference:
            return NotImplemented
        if not (is_array(value) or isinstance(value, _KEPT_AS_THEY_ARE)):
            try:
                reduced = self._take_apart(value)
                if not isinstance(reduced, str):
                    return reduced
            except Exception:  # such as a generator or an open file
                pass
        self.left_out.append(value)
        return _reference, (len(self.left_out) - 1,)


class _Rebuilder(pickle.Unpickler):
    def __init__(self, structure: bytes, left_out: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._left_out = left_out

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _reference.__name__):
            return self._left_out.__getitem__
        return super().find_class(module, name)


class _SavedArray:
    """A copy of an array's values, and of everything else that an in-place operation can change."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._layout = _layout(array)
        self._values = _spare_copy(array)
        if isinstance(array, torch.Tensor):
            self._view = array.detach()  # it keeps the shape and the storage
            self._requires_grad = array.requires_grad
            gradient = _gradient(array)
            self._gradient = None if gradient is None else gradient.clone()

    def new_copy(self) -> Array:
        if isinstance(self._array, torch.Tensor):
            return self._values.to(self._array.device, copy=True)
        return self._values.copy("K")

    def restore(self) -> None:
        array = self._array
        if isinstance(array, torch.Tensor):
            if not self._requires_grad:
                stop_gradients(array)
            if _layout(array) != self._layout:
                array.data = self._view
            if array.is_leaf:
                array.grad = None if self._gradient is None else self._gradient.clone()
            is_expanded = is_dense(array) and 0 in array.stride()
            if is_expanded and torch.equal(array.cpu(), self._values.cpu()):
                return  # an expanded tensor can't be written to
        overwrite(array, self._values)


class Contents:
    """A record of what a value held at one moment.

    With `restorable`, it copies the arrays too. Without `with_values`, it records only their
    layouts. `take_apart` replaces an object's `__reduce_ex__`.
    """

    def __init__(
        self,
        value: Any,
        restorable: bool = False,
        take_apart: Callable[[Any], Any] = _reduce,
        with_values: bool = True,
    ) -> None:
        file = io.BytesIO()
        walker = _Walker(file, take_apart)
        try:
            walker.dump(value)
            self._structure: bytes | int = file.getvalue()
            self._left_out = walker.left_out
        except (RecursionError, pickle.PicklingError):  # then only the value's identity is known
            self._structure, self._left_out = id(value), []
            restorable = False
        self.is_restorable = restorable
        self.arrays = [part for part in self._left_out if is_array(part)]
        self._layouts = [_layout(array) for array in self.arrays]
        self._digests = [digest(array) for array in self.arrays if with_values]
        self._saved = {id(array): _SavedArray(array) for array in self.arrays if restorable}
        self._public = public_arrays(value) if restorable else set()

    @property
    def has_hidden_iterator(self) -> bool:
        """Whether it holds an iterator whose position can't be read or set, such as a generator."""
        return any(isinstance(part, Iterator) for part in self._left_out)

    @property
    def hides_values(self) -> bool:
        """Whether some values could not be read, so that equal records may hide a difference."""
        tensors = filter(torch.is_tensor, self.arrays)
        return self.has_hidden_iterator or any(map(_is_opaque, tensors))

    def equals(self, other: "Contents") -> bool:
        return self.differs_only_in_values(other) and self._digests == other._digests

    def differs_only_in_values(self, other: "Contents") -> bool:
        """Return whether writing the other's arrays into this one's would make the two equal."""
        return self._structure == other._structure and self._layouts == other._layouts

    def restore(self) -> Any:
        """Write the saved values back into the arrays, and return new containers around them."""
        for key in self._saved.keys() & self._public:
            self._saved[key].restore()
        return self.rebuild()

    def rebuild(self) -> Any:
        """Return new containers around the same arrays.

        Arrays inside another library's object are replaced with copies of their saved values.
        """
        if not isinstance(self._structure, bytes):
            raise pickle.UnpicklingError("The value could not be pickled.")
        private = self._saved.keys() - self._public
        parts = [self._saved[id(p)].new_copy() if id(p) in private else p for p in self._left_out]
        return _Rebuilder(self._structure, parts).load()


def public_arrays(value: Any) -> set[int]:
    """Return the ids of the value's arrays, except those inside another library's object."""
    if is_array(value):
        return {id(value)}
    return {
        id(each.value) for each in reach(value) if not each.is_internal and is_array(each.value)
    }
