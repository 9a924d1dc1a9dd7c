"""A rank's share of an act-order matrix, which has a part of nearly every group, in a stack's form."""

import pytest
import torch

from checkpoints import assert_same_tensors, random_layer
from kernels_py._formats.stackable import fit_of
from kernels_py._formats.weights import Weights, row_share
from kernels_py._ops.matmul import awq_dequantize
from support import FP16, assert_same

K, N = 512, 16


@pytest.mark.parametrize("spare_rows", [0, 128])
@pytest.mark.parametrize("shares", [1, 2, 8])
@pytest.mark.parametrize("group_size", [32, 128])
def test_it_is_the_same_matrix_and_comes_back(group_size, shares, spare_rows):
    tensors, dense = random_layer("act_order", K, N, group_size, FP16, torch.randperm(K))
    for rank, rows in enumerate(dense.chunk(shares)):
        share = row_share(Weights("gptq", K, N, group_size, tensors), rank, shares)
        fit = fit_of(share)
        fitted = fit.apply(share, fit.depth + spare_rows, True)
        *packed, sources = fitted.tensors.values()
        assert_same(
            torch.zeros_like(rows).index_add(0, sources, awq_dequantize(*packed).double()).half(), rows.half()
        )
        assert_same_tensors(fit.undo(fitted).tensors, share.tensors)
