"""Every op that docs/torch-ops.md lists, against eager torch, on torch's own sample inputs."""

import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from support import close, matches, on_tiles

pytestmark = pytest.mark.filterwarnings("ignore")

PAGE = (Path(__file__).parents[3] / "docs/torch-ops.md").read_text()
SAMPLES = 2
LARGEST = 2000
OTHER_TYPES = [torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool]
# Equal elements may come in any order from these, and narrow types have many. torch's last one overflows in f16.
ONLY_F32 = {"topk", "kthvalue", "mode", "median", "nanmedian", "sort", "argsort", "F.soft_margin_loss"}
DEAD_ROWS = 3
# The nuclear norm needs a factorisation, and a partial view reaches outside the tensor that it is given.
UNSUPPORTED_VARIANTS = {"nuc", "partial_views"}


def listed(heading):
    return re.findall(r"`([\w.]+)`", PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0])


def variants(name):
    found = [op for op in op_db if op.name.replace("nn.functional.", "F.") == name]
    assert found, f"torch has no sample inputs for {name}"
    return [op for op in found if op.variant_test_name not in UNSUPPORTED_VARIANTS]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def copied(tree):
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), tree)


def samples(op, dtype, count, requires_grad=False):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    given = [(each.input, each.args, each.kwargs) for each in op.sample_inputs("cpu", dtype, requires_grad)]
    given = [each for each in given if all(tensor.numel() <= LARGEST for tensor in tensors_in(each))]
    return random.Random(op.name).sample(given, min(count, len(given)))


def call(op, given):
    first, args, kwargs = given
    return op.op(first, *args, **kwargs)


def gradients(op, given):
    leaves = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
    results = [tensor for tensor in tensors_in(call(op, given)) if tensor.requires_grad]
    losses = [(tensor * torch.arange(tensor.numel()).cos().view(tensor.shape)).sum() for tensor in results]
    return torch.autograd.grad(losses, leaves, allow_unused=True) if losses else None


def compare(function, given, tolerance=2e-4):
    close(on_tiles(function)(copied(given)), function(copied(given)), tolerance)


def compare_behind_a_mask(function, given):
    """Each tensor with as many rows as the first is what a mask leaves of one with dead rows of NaN."""
    rows = next((len(tensor) for tensor in tensors_in(given) if tensor.dim()), None)
    if rows is None:
        return
    mask = torch.randperm(rows + DEAD_ROWS) < rows
    is_masked = [tensor.shape[:1] == (rows,) for tensor in tensors_in(given)]

    def each_masked(change, tree):
        flags = iter(is_masked)
        return tree_map_only(Tensor, lambda tensor: change(tensor) if next(flags) else tensor, tree)

    def padded(tensor):
        return torch.full((len(mask), *tensor.shape[1:]), torch.nan).to(tensor.dtype).index_put((mask,), tensor)

    model = on_tiles(lambda tree, mask: function(each_masked(lambda tensor: tensor[mask], tree)))
    close(model(each_masked(padded, copied(given)), mask), function(copied(given)), 2e-4)


@pytest.mark.parametrize("name", listed("With gradients") + listed("Without gradients"))
def test_op(name):
    for op in variants(name):
        for given in samples(op, torch.float32, SAMPLES):
            compare(partial(call, op), given)
        for given in samples(op, torch.float32, 1):
            compare_behind_a_mask(partial(call, op), given)
        others = [dtype for dtype in OTHER_TYPES if dtype in op.supported_dtypes("cpu") and name not in ONLY_F32]
        for dtype in random.Random(name).sample(others, min(1, len(others))):
            for given in samples(op, dtype, 1):
                compare(partial(call, op), given, 2e-2 if dtype == torch.float16 else 2e-4)
        for given in samples(op, torch.float32, 1, True) if name in listed("With gradients") else []:
            compare(partial(gradients, op), given)


def test_a_program_that_imports_only_torch():
    """PyG, the optimisers and torch's samples all import parts of torch that a capture could otherwise meet first."""
    program = "import torch, zellige; print(zellige.inferenceModel(torch.nan_to_num)(torch.tensor(torch.nan)).item())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "0.0"


def test_ctc_loss_takes_its_lengths_as_lists():
    scores, labels = torch.randn(6, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 3]])
    matches(lambda scores: torch.nn.functional.ctc_loss(scores, labels, [6, 5], [2, 1]), (scores,))
