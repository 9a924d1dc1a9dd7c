"""The cases of attention_cases.py, and the copy into or out of a cache, as Calls."""

import copy

import torch

import awq_ft_ext
import kernels_py
from attention_cases import Masked, Ring, fp8_codes, fp8_values, poison, same_bits
from calls import Call, copied
from kernels_py._ops.attention import decode_attention
from kernels_py._ops.copy_kv import copy_kv


class Attend(Call):
    """Arguments have the names of the case's attributes."""

    names = "q", "keys", "values", "lengths", "slopes", "scale"
    beyond_the_oracle = "lengths", "timestep"

    def __init__(self, case):
        self.case, self.arguments = case, {name: getattr(case, name) for name in self.names}

    @staticmethod
    def function(q, keys, values, lengths, slopes, scale):
        return kernels_py.decode_attention(q, keys, values, lengths=lengths, alibi_slopes=slopes, scale=scale)

    def check(self, results, **arguments):
        (out, *caches), case = results, copy.copy(self.case)
        vars(case).update(copied(arguments, compact), dtype=arguments["q"].dtype)
        before = case.snapshot()
        vars(case).update(zip(self.written, map(compact, caches), strict=True))
        case.verify(out, before)


class AttendMasked(Attend):
    function, names = staticmethod(decode_attention), (*Attend.names, "mask")


class AttendRing(Attend):
    function = staticmethod(awq_ft_ext.single_query_attention)
    names = "q", "k", "v", "k_cache", "v_cache", "lengths", "slopes", "timestep"
    written = needs_dense_rows = Ring.caches
    returns_too = True

    def __init__(self, case):
        super().__init__(case)
        self.arguments |= zip(["dim", "base", "neox"], case.rotary, strict=True)

    def check(self, results, dim, base, neox, **arguments):
        super().check(results, **arguments, rotary=(dim, base, neox))


def attention_of(case):
    return {Ring: AttendRing, Masked: AttendMasked}.get(type(case), Attend)(case)


def compact(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


class CopyKv(Call):
    function, written = staticmethod(copy_kv), ("keys_out", "values_out")

    def __init__(self, device, shape, source, target):
        """Each of the two is a float type, or uint8 for FP8."""
        pair = torch.randn(2, *shape, device=device)
        keys, values = fp8_codes(pair) if source == torch.uint8 else pair.to(source)
        outputs = {name: poison(shape, keys.new_empty(0, dtype=target)) for name in self.written}
        self.arguments = {"keys": keys, "values": values, **outputs}

    @staticmethod
    def check(results, keys, values, keys_out, values_out):
        for got, given in zip(results, (keys, values), strict=True):
            if given.dtype == torch.uint8:
                given = fp8_values(given).to(keys_out.dtype)
            elif keys_out.dtype == torch.uint8:
                given = fp8_codes(given)
            assert same_bits(got, given)
