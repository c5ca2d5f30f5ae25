"""The innermost loops of the CPU product, as LLVM vector code.

Each emitter takes an IRBuilder and integer arguments, of which the first few are addresses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

PANEL = 64  # rows or columns whose words lie side by side
TILE_ROWS = 4  # with 4 vectors of columns, a tile's counts fill 16 of the 32 vector registers
BYTE_STEPS = 31  # a byte can hold the sum of this many counts of up to 8
STREAMS = 8  # memory is read fastest from about this many streams in turn
LOOKUPS = 7  # half a byte can hold the sum of this many entries of up to 2

Value = Any
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


def _at(builder: Any, address: Value, offset: int, kind: Any) -> Value:
    start = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [I64(offset)]), kind.as_pointer())


def _load(builder: Any, address: Value, offset: int, kind: Any) -> Value:
    return builder.load(_at(builder, address, offset, kind), align=1, typ=kind)


def _store(builder: Any, value: Value, address: Value, offset: int) -> None:
    builder.store(value, _at(builder, address, offset, value.type), align=1)


def _advanced(builder: Any, address: Value, index: Value, stride: int) -> Value:
    return builder.add(address, builder.mul(index, I64(stride)))


def _filled(like: Value, number: int) -> Value:
    return like.type([number] * like.type.count)


def _pick(builder: Any, vector: Value, indices: list[int]) -> Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(indices))(indices))


def _repeated(builder: Any, value: Value) -> Value:
    """Broadcast an integer to a vector of 64 words."""
    one = ir.VectorType(I32, 1)(None)
    one = builder.insert_element(one, builder.trunc(value, I32), I32(0))
    return _pick(builder, one, [0] * PANEL)


def _in_this_order(builder: Any, value: Value) -> Value:
    """Return `value` through empty assembly code, which hides from LLVM that it is a sum.

    LLVM would regroup the additions and run out of x86 registers.
    """
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], False)


def _call(builder: Any, name: str, *arguments: Value) -> Value:
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _add_into(builder: Any, total: Value, value: Value) -> None:
    builder.store(builder.add(builder.load(total), value), total)


def sign_word(builder: Any, source: Value, target: Value) -> None:
    """Pack 32 floats into one word, with a set bit for each negative one."""
    values = _load(builder, source, 0, ir.VectorType(ir.FloatType(), 32))
    negative = builder.fcmp_ordered("<", values, values.type(None))
    _store(builder, builder.bitcast(negative, I32), target, 0)


def sign_rows(builder: Any, source: Value, stride: Value, target: Value, first_bit: Value) -> None:
    """Add the signs of 8 rows of 64 floats to 64 words, from `first_bit` on.

    `stride` is in bytes.
    """
    floats, words = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(I32, PANEL)
    bits = words(None)
    for row in range(STREAMS):
        values = _load(builder, _advanced(builder, source, stride, row), 0, floats)
        negative = builder.fcmp_ordered("<", values, floats(None))
        bits = builder.or_(bits, builder.select(negative, _filled(bits, 1 << row), words(None)))
    bits = builder.shl(bits, _repeated(builder, first_bit))
    _store(builder, builder.or_(bits, _load(builder, target, 0, words)), target, 0)


def count_bits(builder: Any, source: Value, total: Value) -> None:
    """Add the number of set bits in each of 64 words to 64 totals."""
    vector = ir.VectorType(I32, PANEL)
    counted = _call(builder, f"llvm.ctpop.v{PANEL}i32", _load(builder, source, 0, vector))
    _store(builder, builder.add(counted, _load(builder, total, 0, vector)), total, 0)


def prefetch(builder: Any, address: Value) -> None:
    """Prefetch one panel's width of results, which will soon be written."""
    kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for offset in range(0, 4 * PANEL, 64):
        builder.call(function, [_at(builder, address, offset, I8), I32(0), I32(2), I32(1)])


def _popcount_tile(
    lanes: int, bytewise: bool, builder: Any, a: Value, b: Value, counts: Value, pairs: Value
) -> None:
    """Multiply 4 rows by 4 vectors of columns in 16 registers, with one popcount for two words.

    Let a1 and a2 be two words of a row, b1 and b2 those of a column, p = a1 ^ a2 and r = b1 ^ b2.
    At each bit position, (a1 ^ b1) + (a2 ^ b2) = 2g - p + r, where g is ~r if a2 ^ b1, and else p.
    Only g depends on both the row and the column, so only its bits are counted into `counts`.
    `a` points to pairs of words (a2, p), and `b` to pairs (b1, ~r).
    """
    vector = ir.VectorType(I32, lanes)
    counted = ir.VectorType(I8, 4 * lanes) if bytewise else vector
    cells = [(row, column) for row in range(TILE_ROWS) for column in range(4)]
    totals = {cell: cgutils.alloca_once_value(builder, counted(None)) for cell in cells}
    with cgutils.for_range(builder, pairs) as loop:
        a_pair = _advanced(builder, a, loop.index, 8 * TILE_ROWS)
        b_pair = _advanced(builder, b, loop.index, 8 * PANEL)
        columns = [
            [_load(builder, b_pair, 4 * (half * PANEL + lanes * i), vector) for half in range(2)]
            for i in range(4)
        ]
        for row in range(TILE_ROWS):
            offsets = (4 * row, 4 * (TILE_ROWS + row))
            words = (_load(builder, a_pair, place, ir.VectorType(I32, 1)) for place in offsets)
            a2, p = (_pick(builder, word, [0] * lanes) for word in words)
            for i, (b1, not_r) in enumerate(columns):
                g = builder.xor(p, builder.and_(builder.xor(a2, b1), builder.xor(p, not_r)))
                name = f"llvm.ctpop.v{counted.count}{counted.element}"
                _add_into(
                    builder, totals[row, i], _call(builder, name, builder.bitcast(g, counted))
                )
    for (row, column), cell in totals.items():
        total = builder.load(cell)
        while total.type != vector:  # neighbours are added pairwise, which NEON does in one step
            half = ir.VectorType(ir.IntType(2 * total.type.element.width), total.type.count // 2)
            even, odd = (_pick(builder, total, list(range(i, 2 * half.count, 2))) for i in (0, 1))
            total = builder.add(builder.zext(even, half), builder.zext(odd, half))
        offset = 4 * (row * PANEL + column * lanes)
        _store(builder, builder.add(total, _load(builder, counts, offset, vector)), counts, offset)


# AVX-512 counts the bits of whole words. NEON counts those of bytes, for up to BYTE_STEPS pairs.
wide_tile: Callable[..., None] = partial(_popcount_tile, 16, False)
narrow_tile: Callable[..., None] = partial(_popcount_tile, 4, True)


def write_row(
    builder: Any, counts: Value, terms: Value, target: Value, base: Value, count: Value, adds: Value
) -> None:
    """Write `count` floats of base + 2 × terms − 4 × counts.

    If `adds` is set, add them to the target instead.
    """
    integers, floats = ir.VectorType(I32, PANEL), ir.VectorType(ir.FloatType(), PANEL)
    repeated = partial(_repeated, builder)
    g, not_r = (_load(builder, source, 0, integers) for source in (counts, terms))
    half = builder.sub(not_r, builder.add(g, g))
    values = builder.sitofp(builder.add(repeated(base), builder.add(half, half)), floats)
    inside = builder.icmp_signed("<", integers(list(range(PANEL))), repeated(count))
    read_mask = builder.and_(inside, builder.icmp_signed("!=", repeated(adds), integers(None)))
    pointer = _at(builder, target, 0, floats)
    load = ir.FunctionType(floats, [pointer.type, I32, read_mask.type, floats])
    store = ir.FunctionType(ir.VoidType(), [floats, pointer.type, I32, read_mask.type])
    get = partial(cgutils.get_or_insert_function, builder.module)
    before = builder.call(
        get(load, f"llvm.masked.load.v{PANEL}f32.p0"), [pointer, I32(4), read_mask, floats(None)]
    )
    builder.call(
        get(store, f"llvm.masked.store.v{PANEL}f32.p0"),
        [builder.fadd(before, values), pointer, I32(4), inside],
    )


def spread_nibbles(builder: Any, source: Value, target: Value) -> None:
    """Spread a panel's 64 words into 8 rows, 128 bytes apart, with one nibble in each byte.

    Even bytes take the first 16 of each 32 columns, because `lookup_tile` separates them again.
    """
    for half in range(2):
        words = _load(builder, source, 128 * half, ir.VectorType(I8, 128))
        for byte in range(4):
            both = _pick(builder, words, [4 * (i // 2 + i % 2 * 16) + byte for i in range(32)])
            low, high = builder.and_(both, _filled(both, 15)), builder.lshr(both, _filled(both, 4))
            _store(builder, low, target, 256 * byte + 32 * half)
            _store(builder, high, target, 256 * byte + 32 * half + 128)


def lookup_tile(
    builder: Any, pairs: Value, nibbles: Value, tables: Value, counts: Value, steps: Value
) -> None:
    """Multiply two rows by 128 columns on AVX2, which has no vector popcount.

    A nibble of each row picks a table, and one byte shuffle looks 32 columns' nibbles up in it.
    That does the XOR and the count for both rows, one in each half of a byte. As in
    `_popcount_tile`, the differing bits are 2g - p + r, and only g is looked up. Here, p and r are
    the parities of the nibbles.

    g is at most 2, so a step can add up seven lookups before half a byte overflows. `steps` may be
    at most 18, or a whole byte could overflow.
    """
    bytes_, shorts = ir.VectorType(I8, 32), ir.VectorType(I16, 16)
    plain, shifted = (
        [cgutils.alloca_once_value(builder, bytes_(None)) for _ in range(4)] for _ in range(2)
    )
    with cgutils.for_range(builder, steps) as loop:
        choices = _advanced(builder, pairs, loop.index, LOOKUPS * PANEL)
        columns = _advanced(builder, nibbles, loop.index, LOOKUPS * 128)
        sums = [bytes_(None)] * 4
        for i in range(LOOKUPS):
            offset = builder.zext(_load(builder, choices, i * PANEL, I16), I64)
            table = _load(builder, builder.add(tables, offset), 0, ir.VectorType(I8, 16))
            table = _pick(builder, table, [*range(16)] * 2)
            for column in range(4):
                indices = _load(builder, columns, 128 * i + 32 * column, bytes_)
                entries = _call(builder, "llvm.x86.avx2.pshuf.b", table, indices)
                sums[column] = _in_this_order(builder, builder.add(sums[column], entries))
        for column, found in enumerate(sums):
            moved = builder.lshr(builder.bitcast(found, shorts), shorts([4] * 16))
            _add_into(builder, plain[column], found)
            _add_into(builder, shifted[column], builder.bitcast(moved, bytes_))
    for column in range(4):
        both = (builder.bitcast(builder.load(each[column]), shorts) for each in (plain, shifted))
        for (row, odd), count in _separated(builder, *both).items():
            offset = 2 * (128 * row + 32 * column + 16 * odd)
            total = builder.add(count, _load(builder, counts, offset, shorts))
            _store(builder, total, counts, offset)


def _separated(builder: Any, plain: Value, shifted: Value) -> dict[tuple[int, int], Value]:
    """Return the counts by (row, column parity).

    Nothing was masked, so each byte holds its own count plus 16 times its upper neighbour's.
    """

    def less(byte: Value, neighbour: Value) -> Value:
        own = builder.sub(byte, builder.shl(neighbour, _filled(byte, 4)))
        return builder.and_(own, _filled(byte, 255))

    odd_second = builder.lshr(shifted, _filled(plain, 8))
    odd_first = less(builder.lshr(plain, _filled(plain, 8)), odd_second)
    even_second = less(shifted, odd_first)
    even_first = less(plain, even_second)
    return {(0, 0): even_first, (0, 1): odd_first, (1, 0): even_second, (1, 1): odd_second}
