import pytest

from gradkernels.jax import _choice, _convolution, _normalisation, _pooling, _resizing


@pytest.fixture(autouse=True, scope="module")
def any_size():
    """Small calls reach the kernels too."""
    with pytest.MonkeyPatch.context() as patch:
        for module in _convolution, _normalisation, _pooling, _resizing:
            patch.setattr(module, "check_worth", lambda *_: None)
        _choice._chosen.clear_cache()
        yield
    _choice._chosen.clear_cache()
