"""The HiFloat8 format and its public functions."""

import importlib.util
import math
import pickle

import numpy as np
import pytest
import torch

from gradkernels import hifloat8
from tests.support import storage
from tests.support.checks import assert_equal_values, refuses
from tests.support.data import FLOAT32, FLOAT64, HALF_TYPES, TYPES, to_torch, widened

CODES = np.arange(256, dtype=np.uint8)

# It has no release for newer Pythons. The format's definition is tested below without it too.
needs_en_dtypes = pytest.mark.skipif(
    importlib.util.find_spec("en_dtypes") is None, reason="en_dtypes is not installed"
)


def defined_values():
    """Each code's value, by enumerating the fields of each row of the format's table."""
    values = {code: 2.0 ** (code - 23) for code in range(1, 8)}
    values |= {0b0001_000 + m: 1 + m / 8 for m in range(8)}
    rows = [(0b11, 3, 1), (0b10, 2, 2), (0b01, 1, 3), (0b001, 0, 3)]
    for prefix, exponent_bits, mantissa_bits in rows:
        for s, e, m in np.ndindex(2, 2**exponent_bits, 2**mantissa_bits):
            code = ((prefix << 1 | s) << exponent_bits | e) << mantissa_bits | m
            values[code] = 2.0 ** ((-1) ** s * (2**exponent_bits + e)) * (1 + m / 2**mantissa_bits)
    values |= {0x00: 0.0, 0x6F: math.inf}
    magnitudes = [values[code] for code in range(128)]
    return np.array([*magnitudes, math.nan, *np.negative(magnitudes[1:])])


def rounded(values, **options):
    return hifloat8.decode(hifloat8.encode(values, **options))


def codes_of(values):
    return hifloat8.to_bits(hifloat8.encode(values))


def test_every_code_decodes_to_its_value():
    decoded = hifloat8.decode(hifloat8.from_bits(CODES))
    assert decoded.dtype == FLOAT32
    assert_equal_values(decoded, defined_values())
    assert decoded[np.isfinite(decoded)].max() == 32768


@pytest.mark.parametrize("dtype", [*TYPES, FLOAT64], ids=str)
def test_every_value_encodes_to_its_code(dtype):
    np.testing.assert_array_equal(codes_of(defined_values().astype(dtype)), CODES)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_rounds_to_nearest_with_ties_away_from_zero(dtype, sign):
    steps = np.sort(defined_values()[:128])
    ties = np.append((steps[:-2] + steps[1:-1]) / 2, 40960).astype(dtype)
    assert ties[0] == 2.0**-23
    assert_equal_values(rounded(sign * ties), sign * steps[1:])
    assert_equal_values(rounded(sign * np.nextafter(ties, 0)), sign * steps[:-1])


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_value_rounds_as_in_float64(dtype):
    values = np.arange(65536, dtype=np.uint16).view(dtype)
    np.testing.assert_array_equal(codes_of(values), codes_of(widened(values)))
    np.testing.assert_array_equal(codes_of(to_torch(values)).numpy(), codes_of(values))


def test_negative_zero_and_underflow_are_zero_and_not_nan():
    assert codes_of([-0.0, -1e-9, -1e-300]).tolist() == [0, 0, 0]


def test_nan_with_only_low_mantissa_bits_is_nan():
    assert (
        codes_of(np.array([0x7F800001, 0xFF800001], np.uint32).view(FLOAT32)).tolist() == [128] * 2
    )


def test_saturation_clamps_finite_values_alone():
    values = [40959, 40960, -1e30, 1e300, math.inf, -math.inf, math.nan, 3]
    expected = [32768, 32768, -32768, 32768, math.inf, -math.inf, math.nan, 3]
    assert_equal_values(rounded(values, saturate=True), expected)


@needs_en_dtypes
def test_agrees_with_en_dtypes():
    import en_dtypes

    assert_equal_values(CODES.view(en_dtypes.hifloat8).astype(FLOAT32), defined_values())
    tops = np.arange(65536, dtype=np.uint32) << 16
    lows = np.random.default_rng(0).integers(0, 65536, 65536, np.uint32)
    values = np.concatenate([tops, tops | 0xFFFF, tops | lows]).view(FLOAT32)
    with np.errstate(all="ignore"):
        expected = values.astype(en_dtypes.hifloat8).view(np.uint8)
    np.testing.assert_array_equal(codes_of(values), expected)


@needs_en_dtypes
def test_takes_en_dtypes_arrays():
    import en_dtypes

    import gradkernels as gk

    theirs = CODES.view(en_dtypes.hifloat8)
    assert np.shares_memory(hifloat8.to_bits(theirs), CODES)
    assert_equal_values(hifloat8.decode(theirs), defined_values())
    np.testing.assert_array_equal(codes_of(theirs), CODES)
    x, dy = theirs.reshape(1, 1, 1, 1, 256), theirs[8:9].reshape(1, 1, 1, 1, 1)
    for module in (gk.reference, gk):
        dw = module.conv3d_backprop_filter(x, x.shape, dy, (1,) * 5, (0,) * 6)
        assert_equal_values(dw.ravel(), defined_values())


@pytest.mark.parametrize("kind", storage.READABLE)
def test_encodes_any_storage(kind, dtype):
    values = storage.READABLE[kind](np.linspace(-9, 9, 24).reshape(2, 3, 4).astype(dtype))
    assert_equal_values(rounded(values), rounded(widened(values).tolist()))


@pytest.mark.parametrize("values", [3, 3.0, np.float32(3), [], [[3], [3]], torch.tensor(3)])
def test_takes_numbers_and_lists(values):
    assert hifloat8.encode(values).shape == np.shape(values)
    assert_equal_values(rounded(values), np.full(np.shape(values), 3))


def test_tensors_stay_tensors_in_their_memory_format():
    values = torch.linspace(-9, 9, 240).reshape(2, 3, 2, 4, 5)
    values = values.contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    encoded = hifloat8.encode(values)
    bits, decoded = hifloat8.to_bits(encoded), hifloat8.decode(encoded)
    assert (bits.dtype, decoded.dtype) == (torch.uint8, torch.float32)
    assert bits.stride() == decoded.stride() == values.stride()
    assert_equal_values(decoded, rounded(values.detach().numpy()))


@pytest.mark.parametrize("bits", [CODES, torch.from_numpy(CODES)], ids=["numpy", "torch"])
def test_wrapping_copies_nothing(bits):
    array = hifloat8.from_bits(bits)
    assert isinstance(array, hifloat8.Array)
    assert array.shape == (256,)
    assert hifloat8.to_bits(array) is bits


def test_arrays_pickle():
    copy = pickle.loads(pickle.dumps(hifloat8.from_bits(CODES)))
    np.testing.assert_array_equal(hifloat8.to_bits(copy), CODES)


@pytest.mark.parametrize(
    ("function", "argument", "name"),
    [
        (hifloat8.decode, CODES, "array"),
        (hifloat8.decode, torch.from_numpy(CODES), "array"),
        (hifloat8.to_bits, np.ones(2, FLOAT32), "array"),
        (hifloat8.from_bits, CODES.view(np.int8), "bits"),
        (hifloat8.from_bits, torch.ones(2), "bits"),
        (hifloat8.from_bits, [1, 2], "bits"),
        (hifloat8.encode, "1.5", "values"),
        (hifloat8.encode, None, "values"),
        (hifloat8.encode, [[1], [2, 3]], "values"),
        (hifloat8.encode, np.ones(2, np.complex64), "values"),
        (hifloat8.encode, torch.ones(2, dtype=torch.complex64), "values"),
        (hifloat8.encode, np.ma.ones(2), "values"),
        (lambda flag: hifloat8.encode(1.0, saturate=flag), "yes", "saturate"),
    ],
)
def test_refuses(function, argument, name):
    with refuses(name):
        function(argument)
