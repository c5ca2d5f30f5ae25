"""The compiled loops around the tiles: packing, cache blocking and threads.

Packed words have the shape (panels, words, 64); `kernels.py` defines these terms. A *tile* is the
block of results that one call of `tiles.py` computes. A name that ends in `_at` is an address.

Each loop does the share of the work that belongs to `thread`, out of `threads` in all. Its threaded
version runs all the shares at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import intrinsic

from benchlib.binary import tiles
from benchlib.binary.compiling import cached_jit
from benchlib.binary.tiles import BYTE_STEPS, LOOKUPS, PANEL, STREAMS, TILE_ROWS

Array = Any

# The words of this many panels of rows stay in the L2 cache while all the columns pass.
_BLOCK_PANELS = 8
# This many words of one panel of columns take 32 KiB, which fits the L1 cache.
_POPCOUNT_WORDS = 128
# This many words are 112 nibbles: 14 KiB for two panels, and exactly 16 steps of the lookup tile.
_LOOKUP_WORDS = 14
# The table entries of this many words still fit a 16-bit count.
_SHORT_WORDS = 146 * _LOOKUP_WORDS
# `pack_across` builds this many words at a time. They take 8 KiB, and stay in the L1 cache.
_PACKED_COLUMNS = 2048

_serial = cached_jit(nogil=True, error_model="numpy")
_threaded = cached_jit(nogil=True, parallel=True)


def _callable(emit: Callable[..., None]) -> Any:
    """Wrap an LLVM emitter as a function that compiled code calls with a tuple of integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count = len(signature.args[0])
        emit(builder, *(builder.extract_value(values[0], i) for i in range(count)))

    return intrinsic(lambda _, arguments: (types.none(arguments), generate))


_sign_word, _spread_nibbles = _callable(tiles.sign_word), _callable(tiles.spread_nibbles)
_wide_tile, _narrow_tile = _callable(tiles.wide_tile), _callable(tiles.narrow_tile)
_lookup_tile, _count_bits = _callable(tiles.lookup_tile), _callable(tiles.count_bits)
_sign_rows = _callable(tiles.sign_rows)
_prefetch, _write_row = _callable(tiles.prefetch), _callable(tiles.write_row)


@_serial
def _address(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@_serial
def pack_along(thread: int, threads: int, x: Array, stride: int, shape: Any, words: Array) -> None:
    """Pack floats whose packed axis is contiguous. `shape` is (lines, depth)."""
    lines, depth = shape
    source, target, width = _address(x), _address(words), words.shape[1]
    for start in range(thread * 16, len(words) * PANEL, threads * 16):  # a cache line of words each
        panel, lane = divmod(start, PANEL)
        count = max(0, min(16, lines - start))
        words[panel, :, lane + count : lane + 16] = 0
        into = target + 4 * (panel * width * PANEL + lane)
        for word in range(depth // 32):
            for i in range(count):  # reading several streams in turn is faster than reading one
                floats = source + 4 * ((start + i) * stride + 32 * word)
                _sign_word((floats, into + 4 * (PANEL * word + i)))
        for i in range(count if depth % 32 else 0):
            bits = 0
            for k in range(depth // 32 * 32, depth):
                bits |= (x[(start + i) * stride + k] < 0) << (k % 32)
            words[panel, width - 1, lane + i] = bits


@_serial
def pack_across(thread: int, threads: int, x: Array, stride: int, shape: Any, words: Array) -> None:
    """Pack floats whose packed axis is strided, and whose other axis is contiguous."""
    lines, depth = shape
    width, bits = words.shape[1], np.empty(_PACKED_COLUMNS, np.uint32)
    target = _address(bits)
    for task in range(thread, width * -(-lines // _PACKED_COLUMNS), threads):
        start, word = task // width * _PACKED_COLUMNS, task % width
        count = min(_PACKED_COLUMNS, lines - start)
        bits[:] = 0
        for top in range(32 * word, min(32 * word + 32, depth), STREAMS):
            vectorised = count // PANEL * PANEL if top + STREAMS <= depth else 0
            source = _address(x) + 4 * (top * stride + start)
            for i in range(0, vectorised, PANEL):
                _sign_rows((source + 4 * i, 4 * stride, target + 4 * i, top % 32))
            for k in range(top, min(top + STREAMS, depth) if vectorised < count else top):
                values, rest = x[k * stride + start + vectorised :], bits[vectorised:]
                bit = np.uint32(1 << (k % 32))
                for i in range(count - vectorised):
                    rest[i] |= bit if values[i] < 0 else np.uint32(0)
        for offset in range(0, count, PANEL):
            into, panel_bits = words[(start + offset) // PANEL, word], bits[offset:]
            for i in range(PANEL):
                into[i] = panel_bits[i]


@njit(inline="always")
def _write(into: Array, counts: Array, terms: Array, base: int, is_first: bool) -> None:
    """Write one row of results from 16-bit counts.

    Unlike `tiles.write_row`, this uses no masked stores, which are slow on AMD CPUs.
    """
    if is_first:
        for i in range(len(into)):
            into[i] = np.float32(np.int32(base - 2 * terms[i] - 4 * np.int32(counts[i])))
    else:
        for i in range(len(into)):
            into[i] += np.float32(np.int32(base - 2 * terms[i] - 4 * np.int32(counts[i])))


@_serial
def multiply_by_popcount(
    thread: int, threads: int, a: Array, b: Array, depth: int, out: Array, wide: bool
) -> None:
    """Multiply on any CPU but AVX2. `wide` selects the AVX-512 tile.

    `tiles._popcount_tile` explains the formula, with its p, r and g.
    """
    width, most_tiles = a.shape[1], min(len(a), _BLOCK_PANELS) * PANEL // TILE_ROWS
    counts = _aligned(4 * TILE_ROWS * PANEL).view(np.int32).reshape(TILE_ROWS, PANEL)
    columns = _aligned(4 * _POPCOUNT_WORDS * PANEL).view(np.uint32).reshape(-1, PANEL)
    by_tile = columns.view(np.complex128)  # this type moves the words of a tile's rows at once
    rows = np.empty((most_tiles, _POPCOUNT_WORDS), np.complex128)
    row_terms, column_terms = np.empty(most_tiles * TILE_ROWS, np.int32), np.empty(PANEL, np.int32)
    counts_at, all_rows, columns_at = _address(counts), _address(rows), _address(columns)
    upper, lower, left, right = _share(thread, threads, len(a), len(b), 1)
    for top in range(upper, lower, _BLOCK_PANELS):
        bottom = min(top + _BLOCK_PANELS, lower)
        tile_count = -(-(min(bottom * PANEL, len(out)) - top * PANEL) // TILE_ROWS)
        for start in range(0, width, _POPCOUNT_WORDS):
            pairs = (min(_POPCOUNT_WORDS, width - start) + 1) // 2
            for panel in range(top, bottom):
                first_row = (panel - top) * PANEL
                _pair_words(a[panel, start:], pairs, False, columns, row_terms[first_row:])
                for tile in range(min(PANEL // TILE_ROWS, tile_count - first_row // TILE_ROWS)):
                    for word in range(2 * pairs):
                        rows[first_row // TILE_ROWS + tile, word] = by_tile[word, tile]
            for panel in range(left, right):
                _pair_words(b[panel, start:], pairs, True, columns, column_terms)
                column, count = panel * PANEL, min(PANEL, out.shape[1] - panel * PANEL)
                for tile in range(tile_count):
                    row = top * PANEL + tile * TILE_ROWS
                    for i in range(TILE_ROWS):
                        _prefetch((_address(out) + (row + i) * out.strides[0] + 4 * column,))
                        for j in range(PANEL):
                            counts[i, j] = 0
                    rows_at = all_rows + tile * rows.strides[0]
                    if wide:
                        _wide_tile((rows_at, columns_at, counts_at, pairs))
                    else:
                        _narrow_tiles(rows_at, columns_at, counts_at, pairs)
                    for i in range(min(TILE_ROWS, len(out) - row)):
                        # The columns' terms count the bits of ~r, so the count of r is the number
                        # of all bits minus those terms.
                        base = 2 * (row_terms[tile * TILE_ROWS + i] - 32 * pairs)
                        base += depth if start == 0 else 0
                        target = _address(out) + (row + i) * out.strides[0] + 4 * column
                        sources = (counts_at + 4 * PANEL * i, _address(column_terms))
                        _write_row((*sources, target, base, count, np.int64(start > 0)))
    _keep_alive(counts, rows)
    _keep_alive(columns, column_terms)


@_serial
def _pair_words(words: Array, pairs: int, are_columns: bool, into: Array, terms: Array) -> None:
    """Rearrange a panel's words into the pairs that `tiles._popcount_tile` takes.

    `terms` receives the number of set bits in each line's p (for rows) or ~r (for columns).
    """
    terms[:PANEL] = 0
    flip = np.uint32(0xFFFFFFFF * are_columns)
    for pair in range(pairs):
        present = np.uint32(0xFFFFFFFF * (2 * pair + 1 < len(words)))  # an odd word pairs with 0
        one, other = words[2 * pair], words[min(2 * pair + 1, len(words) - 1)]
        kept, mixed = into[2 * pair], into[2 * pair + 1]
        for i in range(PANEL):
            second = other[i] & present
            kept[i], mixed[i] = one[i] if are_columns else second, one[i] ^ second ^ flip
        _count_bits((_address(mixed), _address(terms)))


@_serial
def _narrow_tiles(rows: int, columns: int, counts: int, pairs: int) -> None:
    for pair in range(0, pairs, BYTE_STEPS):
        rows_at, columns_at = rows + 8 * TILE_ROWS * pair, columns + 8 * PANEL * pair
        for offset in range(0, 4 * PANEL, 64):
            _narrow_tile(
                (rows_at, columns_at + offset, counts + offset, min(BYTE_STEPS, pairs - pair))
            )


@_serial
def multiply_by_lookup(
    thread: int, threads: int, a: Array, b: Array, depth: int, out: Array, tables: Array
) -> None:
    """Multiply on AVX2, two rows by two panels at a time. See `tiles.lookup_tile`."""
    width, half = a.shape[1], PANEL // 2
    counts = _aligned(4 * min(len(a), _BLOCK_PANELS) * PANEL * PANEL).view(np.uint16)
    counts = counts.reshape(-1, 2 * PANEL)
    nibbles = _aligned((8 * _LOOKUP_WORDS + LOOKUPS) * 2 * PANEL)
    counts_at, columns, lookups = _address(counts), _address(nibbles), _address(tables)
    upper, lower, left, right = _share(thread, threads, len(a), len(b), 2)
    for top in range(upper, lower, _BLOCK_PANELS):
        bottom = min(top + _BLOCK_PANELS, lower)
        height = min(bottom * PANEL, len(out)) - top * PANEL
        for outer in range(0, width, _SHORT_WORDS):
            end, is_first = min(width, outer + _SHORT_WORDS), outer == 0
            pairs = _table_offsets(a[top:bottom], outer, end)
            all_pairs, row_terms = _address(pairs), _count_odd_nibbles(a[top:bottom], outer, end)
            for panel in range(left, right, 2):
                counts[:height] = 0
                column_terms = _count_odd_nibbles(b[panel : panel + 2], outer, end)
                # Go backwards, so that the last piece is a full one. Its work hides the wait for
                # the result's memory.
                last = outer + (end - 1 - outer) // _LOOKUP_WORDS * _LOOKUP_WORDS
                for start in range(last, outer - 1, -_LOOKUP_WORDS):
                    words = min(_LOOKUP_WORDS, end - start)
                    steps = -(-8 * words // LOOKUPS)
                    _spread(b, panel, start, words, nibbles)
                    for pair in range(-(-height // 2)):
                        # The pair's two rows are complete only in the last piece.
                        done_rows = 2 * (start == outer)
                        for i in range(2 * pair, 2 * pair + done_rows):
                            out_at = _address(out) + (top * PANEL + i) * out.strides[0]
                            _prefetch((out_at + 4 * PANEL * panel,))
                            _prefetch((out_at + 4 * PANEL * (panel + 1),))
                        pair_at = all_pairs + pair // half * pairs.strides[0] + 2 * (pair % half)
                        pair_at += 8 * (start - outer) * PANEL
                        _lookup_tile(
                            (pair_at, columns, lookups, counts_at + 8 * PANEL * pair, steps)
                        )
                        for i in range(2 * pair, min(2 * pair + done_rows, height)):
                            target = out[top * PANEL + i, panel * PANEL : (panel + 2) * PANEL]
                            base = 2 * row_terms[i] + depth * is_first
                            _write(target, counts[i], column_terms, base, is_first)
            _keep_alive(pairs, nibbles)


@_serial
def _table_offsets(a: Array, start: int, end: int) -> Array:
    """Return the lookup table's offset for each nibble of each pair of rows.

    Zeros pad the last step.
    """
    pairs = np.empty((len(a), 8 * (end - start) + LOOKUPS, PANEL // 2), np.uint16)
    pairs[:, -LOOKUPS:] = 0
    for panel in range(len(a)):
        for word in range(end - start):
            both = a[panel, start + word].view(np.uint64)
            for nibble in range(8):
                into, shift = pairs[panel, 8 * word + nibble], np.uint64(4 * nibble)
                for i in range(PANEL // 2):
                    moved = both[i] >> shift
                    table = moved & np.uint64(15) | moved >> np.uint64(28) & np.uint64(240)
                    into[i] = np.uint64(16) * table
    return pairs


@_serial
def _count_odd_nibbles(panels: Array, start: int, end: int) -> Array:
    """Return, for each line, how many of its nibbles hold an odd number of set bits."""
    totals, sums = np.zeros(len(panels) * PANEL, np.int32), np.empty(PANEL, np.uint32)
    for panel in range(len(panels)):
        into = totals[panel * PANEL :]
        for first in range(start, end, 15):  # each nibble of `some` can count up to 15
            sums[:] = 0
            for word in range(first, min(first + 15, end)):
                words = panels[panel, word]
                for i in range(PANEL):
                    halves = np.uint32(words[i] ^ words[i] >> 2)
                    sums[i] += (halves ^ halves >> 1) & 0x11111111
            for i in range(PANEL):
                in_bytes = (sums[i] & 0x0F0F0F0F) + (sums[i] >> 4 & 0x0F0F0F0F)
                into[i] += np.uint32(in_bytes * 0x01010101) >> 24
    return totals


@_serial
def _spread(b: Array, panel: int, start: int, words: int, nibbles: Array) -> None:
    source, target = _address(b), _address(nibbles)
    for side in range(2):
        # A last panel with no partner is taken twice; the second result is never written.
        panel_at = source + 4 * PANEL * (min(panel + side, len(b) - 1) * b.shape[1] + start)
        for word in range(words):
            _spread_nibbles(
                (panel_at + 4 * PANEL * word, target + 16 * PANEL * word + PANEL * side)
            )
    nibbles[16 * PANEL * words : 16 * PANEL * words + 2 * PANEL * LOOKUPS] = 0


@_serial
def _share(thread: int, threads: int, rows: int, columns: int, unit: int) -> Any:
    """Return this thread's rectangle of panels as (top, bottom, left, right).

    The longer side is split between the threads. Columns are split in multiples of `unit`.
    """
    top, bottom, left, right = 0, rows, 0, columns
    units = (columns + unit - 1) // unit
    if columns > rows:
        left, right = (
            thread * units // threads * unit,
            min(columns, (thread + 1) * units // threads * unit),
        )
    else:
        top, bottom = thread * rows // threads, (thread + 1) * rows // threads
    return top, bottom if left < right else top, left, right


@_serial
def _aligned(size: int) -> Array:
    block = np.empty(size + 64, np.uint8)
    skipped = -_address(block) % 64
    return block[skipped : skipped + size]


@_serial
def _keep_alive(first: Array, second: Array) -> None:
    """Keep two arrays alive. numba would free them while only their addresses are in use."""


@_threaded
def pack_along_threaded(threads: int, x: Array, stride: int, shape: Any, words: Array) -> None:
    for thread in prange(threads):
        pack_along(np.int64(thread), threads, x, stride, shape, words)


@_threaded
def pack_across_threaded(threads: int, x: Array, stride: int, shape: Any, words: Array) -> None:
    for thread in prange(threads):
        pack_across(np.int64(thread), threads, x, stride, shape, words)


@_threaded
def popcount_threaded(threads: int, a: Array, b: Array, depth: int, out: Array, wide: bool) -> None:
    for thread in prange(threads):
        multiply_by_popcount(np.int64(thread), threads, a, b, depth, out, wide)


@_threaded
def lookup_threaded(
    threads: int, a: Array, b: Array, depth: int, out: Array, tables: Array
) -> None:
    for thread in prange(threads):
        multiply_by_lookup(np.int64(thread), threads, a, b, depth, out, tables)
