"""`FlatBuffer`: one allocation, aligned views, zeros between them."""

import copy
import pickle

import pytest
import torch

import mpt
from tests.helpers import BF16, FP16, FP32, assert_equal, cases, each_dtype, host_logic

pytestmark = host_logic


@each_dtype
def test_views_are_aligned_copies_in_one_zero_padded_buffer(device, dtype):
    shapes = {"matrix": (5, 7), "scalar": (), "empty": (0, 3), "vector": (33,)}
    sources = {name: (torch.rand(shape, device=device) + 1).requires_grad_() for name, shape in shapes.items()}
    buffer = mpt.FlatBuffer(sources, dtype)
    assert list(buffer) == list(shapes)
    assert (buffer.flat.ndim, buffer.flat.count_nonzero()) == (1, 35 + 1 + 33)
    for name, view in buffer.items():
        assert_equal(view, sources[name].to(dtype))
        assert view is buffer[name]
        assert view.data_ptr() % 64 == 0
        assert not view.requires_grad
    buffer.flat.zero_()
    assert not any(view.any() for view in buffer.values())
    assert all(source.all() for source in sources.values())


def test_dense_layouts_are_kept_and_others_made_contiguous():
    sources = {
        "last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "sliced": torch.randn(4, 6)[:, ::2],
        "expanded": torch.randn(3).expand(2, 3),
    }
    buffer = mpt.FlatBuffer(sources)
    assert [view.stride() for view in buffer.values()] == [sources["last"].stride(), (3, 1), (3, 1)]
    for name, source in sources.items():
        assert_equal(buffer[name], source)


def test_the_dtype_is_inferred_or_given():
    assert mpt.FlatBuffer({"a": torch.arange(3)})["a"].dtype == torch.int64
    assert mpt.FlatBuffer({"a": torch.ones(1, dtype=BF16), "b": torch.ones(1).double()}, FP32).flat.dtype == FP32
    assert mpt.FlatBuffer({}).flat.shape == (0,)


def test_it_is_a_read_only_mapping():
    buffer = mpt.FlatBuffer({"a": torch.ones(2)})
    assert (len(buffer), "a" in buffer, "b" in buffer, buffer.get("b")) == (1, True, False, None)
    assert buffer != mpt.FlatBuffer(buffer)
    assert "1 tensors" in repr(buffer)
    with pytest.raises(KeyError, match=r"'b'.*\['a'\]"):
        buffer["b"]
    with pytest.raises(TypeError):
        buffer["a"] = torch.ones(2)


@cases("duplicate", {"deepcopy": copy.deepcopy, "pickle": lambda buffer: pickle.loads(pickle.dumps(buffer))})
def test_a_duplicate_is_still_one_buffer(duplicate):
    original = mpt.FlatBuffer({"a": torch.ones(2), "b": torch.ones(3, 2).T})
    twin = duplicate(original)
    twin.flat.mul_(2)
    assert_equal(twin["b"], original["b"] * 2)


@cases(
    ("arguments", "error", "message"),
    {
        "list": (([torch.ones(1)],), TypeError, "pass a mapping"),
        "none": (({"a": None},), TypeError, r"\['a'\] is a NoneType"),
        "sparse": (({"a": torch.ones(2).to_sparse()},), TypeError, "dense"),
        "dtypes": (({"a": torch.ones(1), "b": torch.ones(1, dtype=FP16)},), ValueError, "'b'.*pass dtype="),
        "devices": (({"a": torch.ones(1), "b": torch.ones(1, device="meta")},), ValueError, "one device"),
        "dtype": (({"a": torch.ones(1)}, "fp17"), TypeError, "torch.dtype"),
    },
)
def test_bad_arguments_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        mpt.FlatBuffer(*arguments)
