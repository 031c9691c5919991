"""Cutting a region out of a baseline JPEG without decoding it. The result is a JPEG with the same pixels.

A JPEG is a run of Huffman-coded MCUs (8 or 16 px squares), each of which codes its mean colour (DC) as a
difference from the MCU before. A seek table says where MCUs start, and what the DC values are there. A cut
copies the bits of each MCU row, and codes only the row's first DC differences again. docs/packs.md has the
table's format.

Numba checks no bounds, so every offset that comes from a file or a table is checked here.
benchmarks/fuzz_cutter.py tests that with Numba's checks on.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode.compiled import compiled, inlined, internal

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Lookup = NDArray[np.uint16]
_signed: Any = np.int64  # Numba's `int` leaves an unsigned number unsigned

_SOF0, _SOF1, _DHT, _RST0, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC4, 0xD0, 0xDA, 0xDB, 0xDD
_APP0, _APP14, _APP15, _COMMENT = 0xE0, 0xEE, 0xEF, 0xFE

# The fields of a parsed header. _FRAME and _DATA are the offsets of the SOF segment and of the coded data.
_WIDTH, _HEIGHT, _MCU_WIDTH, _MCU_HEIGHT, _COLUMNS, _ROWS, _COMPONENTS, _RESTART, _FRAME, _DATA = range(10)
_BLOCKS, _DC_SLOT, _AC_SLOT = 10, 13, 16  # for each component: its blocks in an MCU, and its Huffman tables
_TABLES, _FIELDS = 19, 27  # the offset of the Huffman table in each slot: four for DC, and then four for AC

_DC_SIZES, _DC_BITS, _DC_BIAS = 12, 11, 1024  # the DC of 8-bit pixels is from -1024 to 1023
_MAX_BYTES = 2**28  # a seek point has 31 bits for its position
_WINDOW = 12  # the bits that one look-up decodes
_END_OF_BLOCK = 512  # as a number of coefficients; more than the other symbols of a look-up can add up to
_WALK_COST = 0.35  # of walking through data, as a share of decoding it
_VECTOR, _CACHE_LINE = 32, 64  # bytes
_SLACK = 512  # bytes after a buffer's data; more than a block, so that bounds are checked once for each


@compiled
def seek_table(jpeg: Bytes, max_bytes: int) -> Bytes:
    """The finest table of at most `max_bytes`. It is empty if there is none, or the JPEG cannot be cut."""
    header = _parse(jpeg)
    rows, columns = header[_ROWS], header[_COLUMNS]
    steps = (max_bytes // 8 - 1) // rows - 1 if rows else 0
    if steps < 1:
        return np.empty(0, np.uint8)
    return _walk(jpeg, header, -(-columns // steps), rows)


@compiled
def cut(
    jpeg: Bytes, table: Bytes, size: tuple[int, int], region: tuple[int, int, int, int], margin: int
) -> tuple[int, ...]:
    """Overwrite `jpeg` with a JPEG that covers the region (left, top, right, bottom).

    Along an axis on which chroma is subsampled, it covers `margin` more on both sides.

    Return its length, and its (left, top, width, height) in the image. The length is 0, and `jpeg` is
    unchanged, if it is not of this `size` or cannot be cut. Without a table, the data is walked here.
    """
    header = _parse(jpeg)
    width, height, columns = header[_WIDTH], header[_HEIGHT], header[_COLUMNS]
    across = margin if header[_MCU_WIDTH] > 8 else 0
    down = margin if header[_MCU_HEIGHT] > 8 else 0
    left, right = max(region[0] - across, 0), min(region[2] + across, width)
    top, bottom = max(region[1] - down, 0), min(region[3] + down, height)
    if not header[_ROWS] or (width, height) != size or left >= right or top >= bottom:
        return 0, 0, 0, 0, 0
    first_row, end_row = top // header[_MCU_HEIGHT], -(-bottom // header[_MCU_HEIGHT])
    if not len(table):
        table = _walk(jpeg, header, 2, end_row)
    stride = _signed(_load(table, 0)) if len(table) >= 8 else 0
    if not 0 < stride <= columns + 1 or len(table) < _point(columns, stride, end_row, 0):
        return 0, 0, 0, 0, 0
    # libjpeg upsamples chroma differently in an image that is 4 px wide or less.
    step = stride * header[_MCU_WIDTH]
    first, end = max(min(left, width - 5), 0) // step, -(-right // step)
    left, top = first * step, first_row * header[_MCU_HEIGHT]
    width, height = min(end * step, width) - left, min(end_row * header[_MCU_HEIGHT], height) - top

    data = _joined_rows(jpeg, header, table, (first, first_row, end, end_row))
    out = np.empty(header[_DATA] + 2 * len(data) + _SLACK, np.uint8)
    length = _stuff(data, out, _write_header(jpeg, header, width, height, out)) + 2
    if not len(data) or length > len(jpeg):
        return 0, 0, 0, 0, 0
    out[length - 2], out[length - 1] = 0xFF, 0xD9
    _append(out[:length], jpeg, 0)
    return length, left, top, width, height


@compiled
def cut_each(
    memory: Bytes,
    spans: Ints,
    sizes: NDArray[np.int32],
    regions: Ints,
    margins: Ints,
    is_chosen: NDArray[np.bool_],
    may_walk: bool,
    results: Ints,
) -> None:
    """`cut` each chosen image. A span is (start of the JPEG, start of its table, end).

    An image without a table is cut only if `may_walk`, and if that is quicker than decoding it down to the
    region's last row.
    """
    for i in range(len(spans)):
        jpeg, table = memory[spans[i, 0] : spans[i, 1]], memory[spans[i, 1] : spans[i, 2]]
        size = _signed(sizes[i, 0]), _signed(sizes[i, 1])
        left, top, right, bottom = regions[i, 0], regions[i, 1], regions[i, 2], regions[i, 3]
        walk_pays = (right - left) * (bottom - top) < (1 - _WALK_COST) * size[0] * bottom
        if is_chosen[i] and (len(table) or (may_walk and walk_pays)):
            found = cut(jpeg, table, size, (left, top, right, bottom), margins[i])
            for field in range(5):
                results[i, field] = found[field]


# The header


@internal
def _parse(jpeg: Bytes) -> Ints:
    """The fields above. All are 0 unless the JPEG has one baseline scan of 8-bit grey or colour."""
    header, at = np.zeros(_FIELDS, np.int64), 2
    is_valid = 4 <= len(jpeg) < _MAX_BYTES and _short(jpeg, 0) == 0xFFD8
    while is_valid and at + 4 <= len(jpeg) and jpeg[at] == 0xFF:
        marker, end = _byte(jpeg, at + 1), at + 2 + _short(jpeg, at + 2)
        if not at + 4 <= end <= len(jpeg):
            break
        if marker == _SOS:
            header[_DATA] = end
            if header[_FRAME] and _parse_scan(jpeg, at, header):
                return header
            break
        if marker in (_SOF0, _SOF1):
            is_valid = not header[_FRAME] and _parse_frame(jpeg[at + 4 : end], header)
            header[_FRAME] = at
        elif marker == _DHT:
            is_valid = _parse_tables(jpeg, at + 4, end, header)
        elif marker == _DRI and end == at + 6:
            header[_RESTART] = _short(jpeg, at + 4)
        else:
            is_valid = marker in (_DQT, _COMMENT) or _APP0 <= marker <= _APP15
        at = end
    return np.zeros(_FIELDS, np.int64)


@inlined
def _parse_frame(frame: Bytes, header: Ints) -> bool:
    if len(frame) not in (9, 15) or frame[0] != 8 or len(frame) != 6 + 3 * frame[5]:
        return False
    header[_HEIGHT], header[_WIDTH], header[_COMPONENTS] = _short(frame, 1), _short(frame, 3), frame[5]
    for component in range(header[_COMPONENTS]):
        sampling = _byte(frame, 7 + 3 * component) if frame[5] > 1 else 0x11  # a grey MCU is always one block
        across, down = sampling >> 4, sampling & 15
        if not (1 <= across <= 4 and 1 <= down <= 4):
            return False
        header[_BLOCKS + component] = across * down
        header[_MCU_WIDTH] = max(header[_MCU_WIDTH], 8 * across)
        header[_MCU_HEIGHT] = max(header[_MCU_HEIGHT], 8 * down)
    header[_COLUMNS] = -(-header[_WIDTH] // header[_MCU_WIDTH])
    header[_ROWS] = -(-header[_HEIGHT] // header[_MCU_HEIGHT])
    return bool(header[_COLUMNS] and header[_ROWS])


@internal
def _parse_tables(jpeg: Bytes, at: int, end: int, header: Ints) -> bool:
    """A table is its slot, the number of codes of each length from 1 to 16, and their symbols."""
    while at + 17 <= end:
        kind, number = _byte(jpeg, at) >> 4, _byte(jpeg, at) & 15
        symbols, unused_code = _count_codes(jpeg, at + 1)
        if kind > 1 or number > 3 or symbols > 256 or at + 17 + symbols > end:
            return False
        if kind == 0:  # it needs room for the sizes that it lacks, which `_missing_sizes` adds
            for i in range(symbols):
                if jpeg[at + 17 + i] >= _DC_SIZES:
                    return False
            unused_code += len(_missing_sizes(jpeg, at + 1))
        if unused_code > 0xFFFF:  # a code of all ones is not allowed
            return False
        header[_TABLES + 4 * kind + number] = at + 1
        at += 17 + symbols
    return at == end


@inlined
def _parse_scan(jpeg: Bytes, at: int, header: Ints) -> bool:
    scan, components = jpeg[at + 4 : header[_DATA]], header[_COMPONENTS]
    if (
        len(scan) != 4 + 2 * components
        or scan[0] != components
        or (scan[-3], scan[-2], scan[-1]) != (0, 63, 0)
    ):
        return False
    for component in range(components):
        name, slots = scan[1 + 2 * component], _byte(scan, 2 + 2 * component)
        dc, ac = slots >> 4, 4 + (slots & 15)
        if name != jpeg[header[_FRAME] + 10 + 3 * component] or dc > 3 or ac > 7:
            return False
        if not (header[_TABLES + dc] and header[_TABLES + ac]):
            return False
        header[_DC_SLOT + component], header[_AC_SLOT + component] = dc, ac
    return header[_RESTART] % header[_COLUMNS] == 0  # a restart inside a row would split its bits


@internal
def _write_header(jpeg: Bytes, header: Ints, width: int, height: int, out: Bytes) -> int:
    """The cut's header: the new size, complete DC tables, and no metadata or restart interval."""
    at, length = 2, _append(jpeg[:2], out, 0)
    while at < header[_DATA]:
        marker, end = _byte(jpeg, at + 1), at + 2 + _short(jpeg, at + 2)
        if marker == _SOS:
            for slot in range(8):
                if header[_TABLES + slot]:
                    length = _append_table(jpeg, header[_TABLES + slot], slot, out, length)
        if marker in (_SOF0, _SOF1, _DQT, _SOS, _APP0, _APP14):  # the last two name the colour space
            start, length = length, _append(jpeg[at:end], out, length)
            if at == header[_FRAME]:
                out[start + 5], out[start + 6] = height >> 8, height & 0xFF
                out[start + 7], out[start + 8] = width >> 8, width & 0xFF
        at = end
    return length


@internal
def _append_table(jpeg: Bytes, table: int, slot: int, out: Bytes, start: int) -> int:
    end = _append(jpeg[table - 1 : table + 16 + _count_codes(jpeg, table)[0]], out, start + 4)
    if slot < 4:
        missing = _missing_sizes(jpeg, table)
        out[start + 20] += len(missing)
        end = _append(missing, out, end)
    length = end - start - 2
    out[start], out[start + 1], out[start + 2], out[start + 3] = 0xFF, _DHT, length >> 8, length & 0xFF
    return end


# Huffman codes


@inlined
def _count_codes(jpeg: Bytes, table: int) -> tuple[int, int]:
    """How many codes a table has, and the first 16-bit code that it leaves unused."""
    count = code = 0
    for length in range(16):
        count += _byte(jpeg, table + length)
        code = 2 * code + _byte(jpeg, table + length)
    return count, code


@internal
def _missing_sizes(jpeg: Bytes, table: int) -> Bytes:
    """An optimized DC table lacks the sizes that its image never uses. A cut adds them as 16-bit codes."""
    present = 0
    for i in range(_count_codes(jpeg, table)[0]):
        present |= 1 << _byte(jpeg, table + 16 + i)
    missing, count = np.empty(_DC_SIZES, np.uint8), 0
    for size in range(_DC_SIZES):
        missing[count] = size
        count += ~present >> size & 1
    return missing[:count]


@internal
def _lookups(jpeg: Bytes, header: Ints) -> Lookup:
    """For each slot and the next _WINDOW bits: `code length << 8 | symbol`, or 0 for a longer code."""
    lookups = np.empty((8, 1 << _WINDOW), np.uint16)
    for slot in range(8):
        if header[_TABLES + slot]:
            _fill_lookup(jpeg, header[_TABLES + slot], lookups[slot])
    return lookups


@inlined
def _fill_lookup(jpeg: Bytes, table: int, entries: Lookup) -> None:
    at, symbol = _signed(0), table + 16
    for length in range(1, _WINDOW + 1):
        count = 1 << _WINDOW - length
        for _ in range(_byte(jpeg, table + length - 1)):
            _fill(entries[at : at + count], length << 8 | _byte(jpeg, symbol))
            at, symbol = at + count, symbol + 1
    _fill(entries[at:], 0)


@internal
def _skip_lookups(header: Ints, lookups: Lookup) -> Lookup:
    """For each AC slot: `coefficients << 6 | bits` of all the symbols whose codes are in the next bits.

    Skipping several symbols at once is what makes a walk cheaper than decoding. The entries for `width`
    bits start at `1 << width`, and are made from those for fewer bits.
    """
    skips = np.empty((4, 2 << _WINDOW), np.uint16)
    for number in range(4):
        for width in range(1, _WINDOW + 1 if header[_TABLES + 4 + number] else 0):
            entries, at = skips[number, 1 << width : 2 << width], 0
            while at < len(entries):
                found = _signed(lookups[4 + number, at << _WINDOW - width])
                if not 0 < found >> 8 <= width:
                    break
                bits, coefficients = (found >> 8) + (found & 15), _coefficients(found & 0xFF)
                count = 1 << width - (found >> 8)
                if bits >= width or coefficients == _END_OF_BLOCK:
                    _fill(entries[at : at + count], coefficients << 6 | bits)
                else:
                    count = 1 << width - bits
                    rest, part = skips[number, count : 2 * count], entries[at : at + count]
                    for i in range(count):
                        part[i] = rest[i] + (coefficients << 6 | bits)
                at += count
            _fill(entries[at:], 0)
    return skips


@inlined
def _coefficients(symbol: int) -> int:
    """How many of a block's 64 coefficients an AC symbol stands for."""
    return (symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else _END_OF_BLOCK


@inlined
def _symbol(window: np.uint64, lookups: Lookup, jpeg: Bytes, header: Ints, slot: int) -> tuple[int, int]:
    """The length of the code that `window` starts with, or 0 if there is no such code; and its symbol."""
    found = _signed(lookups[np.uint64(slot), window >> 64 - _WINDOW])
    if found:
        return found >> 8, found & 0xFF
    table, first_code, first_symbol = header[_TABLES + slot], 0, 0
    for length in range(1, 17):
        count, offset = _byte(jpeg, table + length - 1), _signed(window >> 64 - length) - first_code
        if 0 <= offset < count:
            return length, _byte(jpeg, table + 16 + first_symbol + offset)
        first_code, first_symbol = 2 * (first_code + count), first_symbol + count
    return 0, 0


@inlined
def _difference(window: np.uint64, size: int) -> int:
    """The DC difference of `size` bits that `window` starts with."""
    value = _signed(window >> 1 >> 63 - size)
    return value if window >> 63 else value - (1 << size) + 1


@internal
def _fill_dc_codes(jpeg: Bytes, table: int, codes: Ints) -> None:
    """`code << 8 | length` for each size, in the table that `_append_table` writes."""
    code, symbol = 0, table + 16
    for length in range(1, 17):
        code *= 2
        for _ in range(_byte(jpeg, table + length - 1)):
            codes[jpeg[symbol]] = code << 8 | length
            code, symbol = code + 1, symbol + 1
    for number, size in enumerate(_missing_sizes(jpeg, table)):
        codes[size] = code + number << 8 | 16


# The coded data


@inlined
def _point(columns: int, stride: int, row: int, step: int) -> int:
    """A seek point's offset in its table. A row has one for every `stride` MCUs, and one for its end."""
    return 8 * (1 + row * (-(-columns // stride) + 1) + step)


@internal
def _walk(jpeg: Bytes, header: Ints, stride: int, rows: int) -> Bytes:
    """The seek table of the first `rows` MCU rows. It is empty if the data is damaged."""
    columns, nothing = header[_COLUMNS], np.empty(0, np.uint8)
    if rows * columns > 4 * len(jpeg):  # a block has at least two bits
        return nothing
    lookups = _lookups(jpeg, header)
    skips, data = _skip_lookups(header, lookups), np.empty(len(jpeg) + _SLACK, np.uint8)
    table, dc = np.empty(_point(columns, stride, rows, 0), np.uint8), np.zeros(3, np.int64)
    _store(table, 0, np.uint64(stride))
    rows_between_restarts = header[_RESTART] // columns or header[_ROWS]
    start, point, zeros = header[_DATA], 8, np.empty(len(jpeg) // 2 + 1, np.int32)
    for first_row in range(0, rows, rows_between_restarts):
        marker, length = _unstuff(jpeg, start, len(jpeg), data, zeros)
        _fill(data[length : length + _SLACK], 0)
        _fill(dc, 0)
        bit = stuffed = 0
        for _ in range(min(rows_between_restarts, rows - first_row)):
            for column in range(0, columns + stride, stride):
                while zeros[stuffed] <= bit >> 3:
                    stuffed += 1
                entry = 8 * (start + stuffed) + bit
                for component in range(3):
                    if not -_DC_BIAS <= dc[component] < _DC_BIAS:
                        return nothing
                    entry = entry << _DC_BITS | dc[component] + _DC_BIAS
                _store(table, point, np.uint64(entry))
                point += 8
                count = min(stride, columns - column)
                bit = _skip_mcus(data, bit, 8 * length, count, dc, jpeg, header, lookups, skips)
                if bit < 0:
                    return nothing
        start = marker + 2
        restart = _RST0 + first_row // rows_between_restarts % 8
        is_last = first_row + rows_between_restarts >= rows
        if not (is_last or (start <= len(jpeg) and jpeg[marker + 1] == restart)):
            return nothing
    return table


@inlined
def _skip_mcus(
    data: Bytes,
    bit: int,
    end: int,
    count: int,
    dc: Ints,
    jpeg: Bytes,
    header: Ints,
    lookups: Lookup,
    skips: Lookup,
) -> int:
    """Add up the DC differences of `count` MCUs. Return the bit after them, or -1 if they are damaged."""
    for _ in range(count):
        for component in range(header[_COMPONENTS]):
            slot = header[_AC_SLOT + component]
            for _ in range(header[_BLOCKS + component]):
                window = _peek(data, bit)
                length, size = _symbol(window, lookups, jpeg, header, header[_DC_SLOT + component])
                dc[component] += _difference(window << length, size)
                bit, window, filled = bit + length + size, window << length + size, 1
                while length and filled < 64:
                    ahead = _peek(data, bit)  # loaded while the look-up is under way
                    entry = _signed(
                        skips[np.uint64(slot - 4), np.uint64(1 << _WINDOW) | window >> 64 - _WINDOW]
                    )
                    bits, total = entry & 63, filled + (entry >> 6)
                    # The code is long, or the block is full before the entry's last symbol.
                    if not entry or (total > 64 and not _END_OF_BLOCK <= total < _END_OF_BLOCK + 64):
                        length, symbol = _symbol(ahead, lookups, jpeg, header, slot)
                        bits, total = length + (symbol & 15), filled + _coefficients(symbol)
                    bit, window, filled = bit + bits, ahead << bits, total
                if not length or bit > end or 64 < filled < _END_OF_BLOCK:
                    return -1
    return bit


@internal
def _joined_rows(jpeg: Bytes, header: Ints, table: Bytes, region: tuple[int, int, int, int]) -> Bytes:
    """The data of a region, given in seek points across and MCU rows down. It is empty if they are wrong."""
    first_step, first_row, end_step, end_row = region
    columns, stride = header[_COLUMNS], _signed(_load(table, 0))
    lookups, nothing = _lookups(jpeg, header), np.empty(0, np.uint8)
    components = header[_COMPONENTS]
    codes = np.empty((components, _DC_SIZES), np.int64)
    for component in range(components):
        _fill_dc_codes(jpeg, header[_TABLES + header[_DC_SLOT + component]], codes[component])
    row, out = np.empty(len(jpeg) + _SLACK, np.uint8), np.empty(len(jpeg) + _SLACK, np.uint8)
    zeros = np.empty(len(jpeg) // 2 + 1, np.int32)
    written, previous, out[0] = 0, np.uint64(0), 0
    for _ in range(3):
        previous = previous << _DC_BITS | np.uint64(_DC_BIAS)
    for number in range(first_row, end_row):
        opening = _load(table, _point(columns, stride, number, first_step))
        closing = _load(table, _point(columns, stride, number, end_step))
        first, last = _signed(opening >> 3 * _DC_BITS), _signed(closing >> 3 * _DC_BITS)
        if not first < last < 8 * len(jpeg) or written + last - first > 8 * len(jpeg):
            return nothing
        if number + 1 < end_row:
            following = _signed(_load(table, _point(columns, stride, number + 1, first_step)) >> 3 * _DC_BITS)
            for at in range(following >> 3, min(following + last - first >> 3, len(jpeg)), _CACHE_LINE):
                _prefetch(jpeg, at)  # type: ignore[call-arg]
        length = _unstuff(jpeg, first >> 3, last >> 3, row, zeros)[1]
        _fill(row[length : length + 16], jpeg[last >> 3])
        copied = bit = first & 7
        end = 8 * length + (last & 7)
        for component in range(components):
            if component:  # the blocks of the component before lie in between
                bit = _skip_blocks(row, bit, end, lookups, jpeg, header, component - 1)
            if not copied <= bit < end:
                return nothing
            window = _peek(row, bit)
            length, size = _symbol(window, lookups, jpeg, header, header[_DC_SLOT + component])
            value = _difference(window << length, size) + _dc(opening, component) - _dc(previous, component)
            if not length or abs(value) >> _DC_BITS or bit + length + size > end:
                return nothing
            written = _put_difference(
                value, codes[component], out, _copy_bits(row, copied, bit, out, written)
            )
            copied = bit + length + size
        written, previous = _copy_bits(row, copied, end, out, written), closing
    return out[: _put(np.uint64(0xFF << 56), -written & 7, out, written) >> 3]


@inlined
def _skip_blocks(
    data: Bytes, bit: int, end: int, lookups: Lookup, jpeg: Bytes, header: Ints, component: int
) -> int:
    """The bit after a component's blocks in one MCU, or -1. Too few to pay for making `_skip_lookups`."""
    for _ in range(header[_BLOCKS + component]):
        filled, slot, window = 0, header[_DC_SLOT + component], _peek(data, bit)
        while filled < 64:
            ahead = _peek(data, bit)  # loaded while the look-up is under way
            length, symbol = _symbol(window, lookups, jpeg, header, slot)
            bits = length + (symbol & 15)
            bit, window = bit + bits, ahead << bits
            if not length or bit > end:
                return -1
            filled, slot = filled + _coefficients(symbol) if filled else 1, header[_AC_SLOT + component]
    return bit


@inlined
def _dc(point: np.uint64, component: int) -> int:
    return _signed(point >> _DC_BITS * (2 - component)) & (1 << _DC_BITS) - 1


@inlined
def _put_difference(value: int, codes: Ints, out: Bytes, bit: int) -> int:
    size = 0
    while abs(value) >> size:
        size += 1
    bits = codes[size] >> 8 << size | value - (value < 0) & (1 << size) - 1
    count = (codes[size] & 0xFF) + size
    return _put(np.uint64(bits) << 64 - count, count, out, bit)


# Bits and bytes. Unsigned offsets spare Numba's test for negative ones, so that LLVM makes one load of eight.


@inlined
def _byte(data: Bytes, at: int) -> int:
    """As a signed number, because Numba makes a float of a variable that holds both kinds."""
    return _signed(data[at])


@inlined
def _short(data: Bytes, at: int) -> int:
    return _byte(data, at) << 8 | _byte(data, at + 1)


@inlined
def _load(data: Bytes, at: int) -> np.uint64:
    word = np.uint64(0)
    for i in range(8):
        word |= np.uint64(data[np.uint64(at + i)]) << 56 - 8 * i
    return word


@inlined
def _store(data: Bytes, at: int, word: np.uint64) -> None:
    for i in range(8):
        data[np.uint64(at + i)] = word >> 56 - 8 * i


@inlined
def _peek(data: Bytes, bit: int) -> np.uint64:
    """At least 57 bits from `bit` on, at the top of a word."""
    return _load(data, bit >> 3) << (bit & 7)


@inlined
def _put(window: np.uint64, count: int, out: Bytes, bit: int) -> int:
    """Write the top `count` bits of `window`, at most 57. Whatever follows them is overwritten."""
    kept = np.uint64(out[np.uint64(bit >> 3)] & 0xFF00 >> (bit & 7)) << 56
    _store(out, bit >> 3, kept | window >> (bit & 7))
    return bit + count


@inlined
def _copy_bits(data: Bytes, start: int, end: int, out: Bytes, bit: int) -> int:
    _put(_peek(data, start), 0, out, bit)
    aligned = start + (-bit & 7)
    source, target, factor = data[aligned >> 3 :], out[bit + 7 >> 3 :], np.uint16(1 << (aligned & 7))
    for i in range(end - aligned + 7 >> 3):  # LLVM gives a product 16-bit lanes, but a shift 64-bit ones
        target[i] = np.uint16((np.uint16(source[i]) << 8 | source[i + 1]) * factor) >> 8
    return bit + end - start


@inlined
def _append(data: Bytes, out: Bytes, at: int) -> int:
    target = out[at:]
    for i in range(len(data)):
        target[i] = data[i]
    return at + len(data)


@inlined
def _fill(entries: NDArray, value: int) -> None:
    for i in range(len(entries)):
        entries[i] = value


@intrinsic
def _prefetch(_: Any, data: Any, at: Any) -> Any:
    """Start loading a byte into the CPU's cache. The CPU does not foresee the jump to the next row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address, number = builder.gep(array.data, [arguments[1]]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, number(0), number(3), number(1)])  # to read, to keep, data
        return context.get_dummy_value()

    return types.none(data, types.int64), generate


@intrinsic
def _move_vector(_: Any, data: Any, at: Any, out: Any, to: Any) -> Any:
    """Copy _VECTOR bytes, and count those before the first 0xFF. Numba cannot vectorize a search."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _VECTOR)

        def address(number: int) -> Any:
            array = context.make_array(signature.args[number])(context, builder, arguments[number])
            return builder.bitcast(builder.gep(array.data, [arguments[number + 1]]), vector.as_pointer())

        values = builder.load(address(0), align=1)
        builder.store(values, address(2), align=1)
        found = builder.bitcast(builder.icmp_unsigned("==", values, vector(0xFF)), ir.IntType(_VECTOR))
        return builder.zext(builder.cttz(found, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(data, types.int64, out, types.int64), generate


@inlined
def _copy_to_ff(data: Bytes, at: int, end: int, out: Bytes, to: int) -> int:
    """Copy up to the next 0xFF or `end`, and return the count. `out` needs _VECTOR bytes to spare."""
    start = at
    while at + _VECTOR <= end:
        _ = data[at + _VECTOR - 1], out[to + _VECTOR - 1]  # no-ops, unless bounds are being checked
        count = _move_vector(data, at, out, to)  # type: ignore[call-arg]
        if count < _VECTOR:
            return at + count - start
        at, to = at + _VECTOR, to + _VECTOR
    while at < end and data[at] != 0xFF:
        out[to] = data[at]
        at, to = at + 1, to + 1
    return at - start


@inlined
def _unstuff(jpeg: Bytes, at: int, end: int, out: Bytes, zeros: NDArray[np.int32]) -> tuple[int, int]:
    """Copy without the zero after each 0xFF. Return where a marker or `end` stopped that, and the length.

    `zeros` gets the length at each zero that was left out, and then _MAX_BYTES.
    """
    length = stuffed = 0
    while True:
        # Looking a vector too far spares the copying of the last bytes one by one.
        count = min(_copy_to_ff(jpeg, at, min(end + _VECTOR, len(jpeg)), out, length), end - at)
        at, length = at + count, length + count
        if at + 1 >= end or jpeg[at + 1]:
            zeros[stuffed] = _MAX_BYTES
            return at, length
        out[length], zeros[stuffed] = 0xFF, length + 1
        at, length, stuffed = at + 2, length + 1, stuffed + 1


@inlined
def _stuff(data: Bytes, out: Bytes, length: int) -> int:
    """Append with a zero after each 0xFF, which would otherwise start a marker. Return the new length."""
    at = 0
    while True:
        count = _copy_to_ff(data, at, len(data), out, length)
        at, length = at + count, length + count
        if at == len(data):
            return length
        out[length], out[length + 1] = 0xFF, 0
        at, length = at + 1, length + 2
