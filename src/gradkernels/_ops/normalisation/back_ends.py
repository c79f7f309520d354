"""Where the normalisations' implementations are."""

from gradkernels._core.plan import BackEnd, Implementations


def on_cpu() -> Implementations:
    from gradkernels._ops.normalisation.cpu.plans import plan

    return {"direct": plan}


def on_gpu() -> BackEnd:
    from gradkernels._ops.normalisation.gpu.plans import BACK_END

    return BACK_END
