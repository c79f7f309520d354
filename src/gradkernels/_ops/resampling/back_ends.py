"""Which of the family's implementations an operator has."""

from gradkernels._core.plan import BackEnd, BackEnds, Implementations


def back_ends(*names: str, gpu: bool = True) -> BackEnds:
    """The implementations with these names on each device; without `gpu`, on the CPU alone."""

    def on_cpu() -> Implementations:
        from gradkernels._ops.resampling.cpu.plans import implementations

        return implementations(names)

    def on_gpu() -> BackEnd:
        from gradkernels._ops.resampling.gpu.plans import back_end

        return back_end(names)

    return BackEnds(on_cpu, on_gpu if gpu else None)
