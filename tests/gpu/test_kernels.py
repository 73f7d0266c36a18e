"""The Triton kernels: right in Triton's interpreter, and buildable for every card, both without a GPU."""

import importlib.util
import itertools
import re

import pytest
import torch
from torch.testing import assert_close

from eval.gpu import stand_ins
from moe_ft.engine.tiles import operators
from moe_ft.storage import stacks

triton = pytest.importorskip("triton")
EXPERTS, OUTPUTS, INPUTS = 3, 24, 64
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # for one block


def own_copy_of_the_kernels(monkeypatch, interpreted):
    """Triton chooses between its interpreter and its compiler when a module is imported."""
    spec = importlib.util.find_spec("moe_ft.engine.tiles.kernels")
    module = importlib.util.module_from_spec(spec)
    if interpreted:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        for owner in (triton.language, triton.language.core, triton.language.math, triton.language.tensor):
            for name, value in list(vars(owner).items()):  # the interpreter replaces these, and puts only some back
                if triton.language.core.is_builtin(value):
                    monkeypatch.setattr(owner, name, value)
        for name in ("sum", "cumsum", "zeros"):  # written in Triton themselves, and already made for its compiler
            monkeypatch.setattr(triton.language, name, triton.jit(getattr(triton.language, name).fn))
    spec.loader.exec_module(module)
    return module


def stored(form, dtype, outputs=OUTPUTS, inputs=INPUTS):
    """The operator's arguments for a stack, and the matrices that they stand for."""
    dense = torch.randn(EXPERTS, outputs, inputs) / 8
    if form in ("plain", "transposed"):
        matrices = dense.to(dtype) if form == "plain" else dense.mT.contiguous().to(dtype).mT
        return (matrices, None, None, [1, 1, 0]), matrices
    if form == "mxfp4":
        shape = EXPERTS, outputs, inputs // 32
        parts = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 124, shape).byte()
        stack = stacks.QuantizedStack(*parts, stacks.expand_mxfp4, stacks.MXFP4, dense.mT.shape, True)
    elif form == "fp8":
        codes, scales = dense.to(torch.float8_e4m3fn), torch.rand(EXPERTS, -(-outputs // 16), inputs // 32) + 0.5
        coding = stacks.byte_coding(codes.dtype, (16, 32))
        stack = stacks.QuantizedStack(
            codes, scales, lambda *a: stacks.expand_fp8(*a, (16, 32)), coding, dense.shape, False
        )
    else:
        stack = stacks.quantize(dense, form, False)
    layout = [*stack.coding.block, int(stack.coding.high_half_first)]
    return (*stack.coded_matrices(), stack.table, layout), stack.matrices(slice(None), dtype)


def product_arguments(form, dtype, loads, backward, rank=4, **sizes):
    torch.manual_seed(0)
    stack, dense = stored(form, dtype, **sizes)
    length, width = dense.shape[1:] if backward else dense.mT.shape[1:]
    rows, ends = torch.randn(sum(loads) + 2, length).to(dtype), torch.tensor(loads).cumsum(0).int()
    places = None if backward else torch.randint(len(rows), (len(rows),))
    factors = [torch.randn(EXPERTS, rank, length) / 8, torch.randn(EXPERTS, rank, width).mT] if rank else [None, None]
    rest = backward, *factors, 0.5, None if backward else torch.randn(EXPERTS, width).to(dtype)
    return (rows, places, ends, *stack, *rest), (rows, places, ends, dense, None, None, [1, 1, 0], *rest)


def launched_product(kernels, arguments):
    rows, places, _, matrices, _, table, _, backward, first, *_ = arguments
    outputs = operators.product_outputs(rows, places, matrices, table, backward, first)
    kernels.launch_product(*(output.fill_(torch.nan) for output in outputs), *arguments)
    return outputs


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "form, dtype, loads, rank",
    [
        ("plain", torch.float32, [130, 0, 7], 4),
        ("transposed", torch.float16, [0, 16, 17], 0),
        *((form, torch.float32, [3, 18, 0], 4) for form in ("int8", "nf4", "fp8", "mxfp4")),
    ],
)
def test_the_product(form, dtype, loads, rank, backward, monkeypatch):
    arguments, on_dense_matrices = product_arguments(form, dtype, loads, backward, rank)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    expected = stand_ins.product(*on_dense_matrices)
    for actual in (
        launched_product(own_copy_of_the_kernels(monkeypatch, True), arguments),
        stand_ins.product(*arguments),
    ):
        assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("form, inputs", [("int8", 72), ("nf4", 192), ("fp8", 160), ("mxfp4", 160)])
def test_codes_in_several_blocks_of_which_the_last_is_partial(form, inputs, backward, monkeypatch):
    arguments, on_dense_matrices = product_arguments(
        form, torch.float32, [97, 0, 1], backward, outputs=136, inputs=inputs
    )
    actual = launched_product(own_copy_of_the_kernels(monkeypatch, True), arguments)
    assert_close(actual, stand_ins.product(*on_dense_matrices), atol=1e-3, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("height, width", [(4, 150), (140, 8)])
def test_the_outer_product(height, width, monkeypatch):
    torch.manual_seed(0)
    left, right, ends = torch.randn(50, height), torch.randn(20, width), torch.tensor([41, 41, 48]).int()
    left[48:] = torch.nan
    arguments, actual = (left, None, right, torch.randint(20, (50,)), ends), torch.empty(EXPERTS, height, width)
    own_copy_of_the_kernels(monkeypatch, True).launch_outer(actual, *arguments)
    assert_close(actual, stand_ins.outer(*arguments), atol=1e-4, rtol=1e-4)


class Builder:
    """Takes a kernel's place, and compiles what would be launched for a card."""

    def __init__(self, kernel, capability):
        self.kernel, self.target, self.built = kernel, triton.backends.compiler.GPUTarget("cuda", capability, 32), {}

    def __getitem__(self, _):
        return self.build

    def build(self, *arguments, **options):
        backend = triton.compiler.make_backend(self.target)
        bind = triton.runtime.jit.create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound, specialisation, rest = bind(*arguments, **options)
        key = repr((specialisation, rest))
        if key not in self.built:
            parsed, signature, constants, attributes = self.kernel._pack_args(
                backend, options, bound, specialisation, rest
            )
            source = triton.compiler.ASTSource(self.kernel, signature, constants, attributes)
            self.built[key] = triton.compile(source, self.target, parsed.__dict__)


@pytest.mark.parametrize("capability, form, backward", [(80, "plain", False), (89, "nf4", True), (120, "mxfp4", False)])
def test_they_build_once_for_all_row_counts_and_fit_the_card(capability, form, backward, monkeypatch):
    kernels = own_copy_of_the_kernels(monkeypatch, False)
    kernels._product, kernels._outer = builders = [Builder(k, capability) for k in (kernels._product, kernels._outer)]
    for load in (100, 128, 333):
        arguments, _ = product_arguments(form, torch.bfloat16, [load] * EXPERTS, backward, 8, outputs=256, inputs=256)
        result, code = launched_product(kernels, arguments)
        kernels.launch_outer(torch.empty(EXPERTS, 256, 8), result, arguments[1], code, None, arguments[2])
    assert [len(builder.built) for builder in builders] == [1, 1]
    for built in itertools.chain(*(builder.built.values() for builder in builders)):
        assert built.metadata.shared <= SHARED_MEMORY[capability] and "mma" in built.asm["ptx"]
    (product,) = builders[0].built.values()
    assert len(re.findall(r"ld\.global(?:\.\w+)*\.b8", product.asm["ptx"])) < 16  # as many as a thread has weights


@pytest.mark.cuda
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("loads", [[1, 0, 3], [700, 0, 129]])
@pytest.mark.parametrize("form", ["plain", "transposed", "int8", "fp8", "mxfp4", "nf4"])
def test_the_product_on_cuda(form, loads, backward):
    if form in ("int8", "nf4"):
        pytest.importorskip("bitsandbytes")
    arguments, on_dense_matrices = product_arguments(form, torch.bfloat16, loads, backward, outputs=200, inputs=320)
    actual = operators.product(*(part.cuda() if isinstance(part, torch.Tensor) else part for part in arguments))
    for got, wanted in zip(actual, stand_ins.product(*on_dense_matrices), strict=True):
        assert_close(got[: sum(loads)].cpu(), wanted[: sum(loads)], atol=0.1, rtol=0.03)
