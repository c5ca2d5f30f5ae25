"""Reads a matrix from a file. The format is detected from the file's content."""

import bz2
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import scipy.sparse
import torch

from benchlib.errors import InputError
from benchlib.files import decode_text, expand_user
from benchlib.sparse import matrix_market, smtx
from benchlib.sparse.layouts import from_scipy
from benchlib.sparse.text import Malformed, check_shape

MAX_BYTES = 2 << 30  # a file is parsed in memory, which takes several times its size
MAX_EDGE_LIST_BYTES = 512 << 20
_TOO_LARGE = f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB"


def read(path: str | os.PathLike[str]) -> torch.Tensor:
    """Read a CSR tensor from Matrix Market, DLMC's `.smtx`, a SciPy `.npz` or an edge list.

    Text may be gzipped. Duplicate entries are summed, and explicit zeros are dropped. If the file
    has no values, every entry is 1.
    """
    file = expand_user(path)
    try:
        return from_scipy(_parse(file))
    except Malformed as error:
        cause = str(error)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        cause = "its compressed data is truncated or damaged"
    except MemoryError:
        cause = "there is not enough memory to read it"
    except OSError as error:
        cause = error.strerror or str(error)
    raise InputError(f"Can't read {file}: {cause}.")


def _parse(file: Path) -> Any:
    if file.stat().st_size > MAX_BYTES:
        raise Malformed(_TOO_LARGE)
    data = file.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        return _parse_npz(data)
    if re.match(rb"\x1f\x8b|BZh[1-9]1AY&SY", data):
        data = _unpacked(data)
    if data[257:262] == b"ustar":
        raise Malformed("it is a tar archive. Unpack it, and give the matrix inside")
    text = decode_text(data)
    if "\0" in text:
        raise Malformed("it is a binary file, but not a SciPy .npz")
    if matrix_market.is_matrix_market(text):
        matrix = matrix_market.parse(text)
        if not text[-1].isspace():
            message = f"{file} has no line end after its last entry, which may have been cut short."
            warnings.warn(message, stacklevel=3)
        return matrix
    # A Matrix Market file with a damaged first line would otherwise pass for an edge list.
    suffixes = {suffix.lower() for suffix in file.suffixes}
    beginning = text[:9999].lower()
    if suffixes & {".mtx", ".mm"} or "%%matrixm" in beginning:
        raise Malformed("its first line must begin with %%MatrixMarket")
    if len(data) > MAX_EDGE_LIST_BYTES:
        raise Malformed(
            f"an edge list or .smtx file has a limit of {MAX_EDGE_LIST_BYTES >> 20} MiB. Save a "
            "larger matrix with scipy.sparse.save_npz"
        )
    if ".smtx" in suffixes or smtx.looks_like_smtx(text):
        return smtx.parse(text)
    from benchlib.sparse import edge_list  # it needs pandas, which measuring must not import

    return edge_list.parse(text)


def _unpacked(data: bytes) -> bytes:
    opener = gzip.open if data.startswith(b"\x1f") else bz2.open
    whole = bytearray()
    with opener(io.BytesIO(data)) as stream:
        while part := stream.read(1 << 24):
            whole += part
            if len(whole) > MAX_BYTES:
                raise Malformed(_TOO_LARGE)
    return bytes(whole)


def _parse_npz(data: bytes) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise Malformed(_TOO_LARGE)
        matrix = scipy.sparse.load_npz(io.BytesIO(data))
        rows, columns = matrix.shape
        check_shape(rows, columns)
        # Loading does not look at the indices, and one out of range would crash a kernel.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except zipfile.BadZipFile:
        raise Malformed("its archive is truncated or damaged") from None
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise Malformed(f"it is not a matrix from scipy.sparse.save_npz ({error})") from None
    return matrix
