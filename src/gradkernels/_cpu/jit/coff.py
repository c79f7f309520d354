"""A repair of Windows' object files (COFF), without which LLVM's loader aborts on some.

An instruction finds a constant by its distance from the instruction's end. If an immediate operand
follows that distance, LLVM makes up for the operand's bytes with a negative addend, which its own
loader then reads as a huge positive one. COFF has kinds of relocation that say the same without.
"""

import struct

_FILE_HEADER = struct.Struct("<HH16x")
"""The machine, and the number of sections."""
_SECTION = struct.Struct("<20xII4xH6x")
"""Where a section's bytes and its relocations start, and the number of those."""
_RELOCATION = struct.Struct("<IIH")
"""The addend's offset in its section, the symbol, and the kind."""
_ADDEND = struct.Struct("<i")

_AMD64 = 0x8664
_REL32 = 4
"""The kind for a distance that ends its instruction. The next five are for 1 to 5 further bytes."""


def repaired(code: bytes) -> bytes:
    """An object file without those addends. Other systems' files stay as they are."""
    machine, sections = _FILE_HEADER.unpack_from(code)
    if machine != _AMD64:
        return code
    result = bytearray(code)
    for section in range(sections):
        start, first, count = _SECTION.unpack_from(
            code, _FILE_HEADER.size + section * _SECTION.size
        )
        for entry in range(first, first + count * _RELOCATION.size, _RELOCATION.size):
            offset, symbol, kind = _RELOCATION.unpack_from(code, entry)
            if (
                kind == _REL32
                and -5 <= (addend := _ADDEND.unpack_from(code, start + offset)[0]) < 0
            ):
                _RELOCATION.pack_into(result, entry, offset, symbol, kind - addend)
                _ADDEND.pack_into(result, start + offset, 0)
    return bytes(result)
