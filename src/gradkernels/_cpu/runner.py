"""The native function that runs a plan: it walks a table of launches, with no Python between them.

All that it reads is 64-bit words:

- A *launch* is one parallel loop: the address of its kernel, the numbers of its tasks, its workers
  and its parameters, and then those parameters.
- A *place* is where an array lies: an index into the call's `bases`, and an offset from that base.
- A *segment* is launches that work on the same arrays: the address of the first, their number, the
  bytes of scratch for each worker, the number of its places, and then those. The first place is
  its *guard*, a word that can switch it off. The others fill the `Frame`, from `Frame.SCRATCH` on.
- A *table* is the most workers of any launch, the number of segments, and then those.
"""

from typing import Any

from gradkernels._cpu import teams
from gradkernels._cpu.jit import Pointer, Var, branch, loop, module, select, when
from gradkernels._cpu.jit.foreign import Native, call, leave, stack_words, words
from gradkernels._cpu.kernel import Frame

MOST_SLOTS = 21
"""The most arrays of one plan. With the frame's other words they fill four cache lines."""


def _launch(launch: Pointer, frame: Pointer, team: Pointer, apart: int) -> None:
    """Run one launch. `apart` is the words between two workers' task counters."""
    kernel, tasks, workers = (launch[i] for i in range(3))
    head = {Frame.KERNEL: kernel, Frame.TASKS: tasks, Frame.WORKERS: workers}
    head |= {Frame.THREAD_NUMBER: 0, Frame.ARRIVED: 0, Frame.PARAMETERS: (launch + 4).integer()}
    for word, value in head.items():
        frame[int(word)] = value
    for worker in loop(workers):
        frame[Frame.SLOTS + MOST_SLOTS + worker * apart] = 0
    for is_alone in branch(workers == 1):
        if is_alone:
            call(kernel, frame.integer())
        else:
            teams.launch(team, frame)


@Native
def walk(table: Any, bases: Any, team: Any) -> None:
    """Run a table's launches on a `Team`. It returns 1 once one objects to the values, else 0.

    A segment with a guard runs only if that word is not zero, and clears it when it has finished.
    """
    workers, count = words(table)[0], words(table)[1]
    apart, tickets = module.current().target.line_bytes // 8, Frame.SLOTS + MOST_SLOTS
    frame, next_segment = stack_words(tickets + workers * apart), Var(table + 2 * 8)
    frame[int(Frame.TICKETS)], frame[int(Frame.OBJECTION)] = tickets, 0
    unguarded = stack_words(1)
    for _ in loop(count):
        segment = words(next_segment.value)
        launch, places = Var(segment[0]), segment[3]
        next_segment.value += 8 * (4 + 2 * places)

        def address(place: Any) -> Any:
            return words(bases)[segment[4 + 2 * place]] + segment[5 + 2 * place]  # noqa: B023

        frame[int(Frame.SCRATCH_BYTES)] = segment[2]
        for place in loop(1, places):
            frame[Frame.SCRATCH - 1 + place] = address(place)
        unguarded[0] = 1
        guard = words(select(address(0) != 0, address(0), unguarded.integer()))
        with when(guard[0] != 0):
            for _ in loop(segment[1]):
                _launch(words(launch.value), frame, words(team), apart)
                with when(frame[int(Frame.OBJECTION)] != 0):
                    leave(1)
                launch.value += 8 * (4 + words(launch.value)[3])
            guard[0] = 0
