"""The repair of Windows' object files."""

from dataclasses import replace

from gradkernels._cpu import llvm, target
from gradkernels._cpu.jit import coff, compiler

COMPARISON = """
@word = dso_local global i64 0
define i1 @compare() nounwind {
  %value = load i64, ptr @word
  %is_five = icmp eq i64 %value, 5
  ret i1 %is_five
}
"""


def test_a_negative_addend_becomes_a_kind_of_relocation():
    llvm.binding().initialize_all_targets(), llvm.binding().initialize_all_asmprinters()
    windows = {"triple": "x86_64-pc-windows-msvc", "cpu": "generic", "absent": frozenset()}
    chosen = replace(target.current(), **windows, features=frozenset())
    code = compiler.object_code(COMPARISON, chosen)
    changes = [pair for pair in zip(code, coff.repaired(code), strict=True) if pair[0] != pair[1]]
    assert changes == [*[(0xFF, 0)] * 4, (4, 5)]


def test_another_systems_object_stays_as_it_is():
    code = b"\x7fELF" + bytes(60)
    assert coff.repaired(code) == code
