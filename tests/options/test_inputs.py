import pytest
import torch

from refcompiler import Input, RefCompilerError

RANGE = {"min_shape": (1, 2), "opt_shape": (3, 2), "max_shape": (5, 2)}


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_an_input_made_from_a_tensor_reproduces_it(format):
    x = torch.randn(2, 3, 4, 5).half().contiguous(memory_format=format)
    [spec] = Input.from_tensors([x])
    assert (spec.shape, spec.dtype, spec.format) == (x.shape, x.dtype, format)
    assert spec.torch_tensor is x
    torch.testing.assert_close(spec.example_tensor(), x, check_stride=True)
    assert spec.example_tensor().data_ptr() != x.data_ptr()
    assert Input.from_tensor(x, disable_memory_format_check=True).example_tensor().is_contiguous()


def test_a_given_tensor_is_cut_or_repeated_to_each_shape():
    x = torch.tensor([[1, 2], [3, 4]])
    spec = Input(**RANGE, torch_tensor=x)
    assert spec.example_tensor("min_shape").tolist() == [[1, 2]]
    assert spec.example_tensor().tolist() == [[1, 2], [3, 4], [1, 2]]


def test_a_drawn_example_has_the_format():
    spec = Input((2, 3, 4, 5), format=torch.channels_last)
    assert spec.torch_tensor.stride() == (60, 1, 15, 3)


def test_shared_dims_count_from_the_front():
    assert Input(**RANGE, shared_dims={-2: "batch"}).shared_dims == {0: "batch"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "nhwc"}, "format must be one of"),
        ({"format": torch.channels_last}, "needs 4 dimensions"),
        ({"shared_dims": ["batch"]}, "must be a dict"),
        ({"shared_dims": {2: "batch"}}, "the rank is 2"),
        ({"shared_dims": {0: 3}}, "a name, not 3"),
        ({"shared_dims": {1: "width"}}, "whose size is fixed"),
        ({"shared_dims": {0: "a", -2: "b"}}, "two names"),
        ({"torch_tensor": [1.0]}, "must be a tensor"),
        ({"torch_tensor": torch.ones(6, 2)}, "does not fit"),
        ({"torch_tensor": torch.ones(3, 2), "dtype": torch.half}, "does not fit"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(RefCompilerError, match=message):
        Input(**RANGE, **arguments)
