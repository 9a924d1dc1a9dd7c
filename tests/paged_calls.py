"""The ops on a serving engine's paged cache, as Calls."""

import torch

from attention_cases import assert_attention, same_bits
from calls import NAN, Call
from kernels_py._ops.paged_attention import paged_attention, store_paged


def random_cache(device, dtype, pages, heads, page, size):
    """In vLLM's order: a position's heads lie together."""
    return torch.randn(pages, page, heads, 2 * size, device=device).to(dtype).transpose(1, 2)


class PagedStore(Call):
    """Some tokens are padding, with slots outside the cache."""

    function, written = staticmethod(store_paged), ("cache",)

    def __init__(self, device, dtype, tokens, *, heads=2, size=64, page=16):
        pages = tokens // page + 2
        k, v = torch.randn(tokens, 3 * heads, size, device=device).to(dtype).chunk(3, 1)[1:]
        slots = torch.randperm(pages * page, device=device)[:tokens]
        slots[1::5], slots[3::7] = -1, pages * page
        cache = random_cache(device, dtype, pages, heads, page, size)
        self.arguments = {"k": k, "v": v, "cache": cache, "slots": slots}

    @staticmethod
    def check(results, k, v, cache, slots):
        expected, page = cache.clone(), cache.shape[2]
        for token, slot in enumerate(slots.tolist()):
            if slot in range(len(cache) * page):
                expected[slot // page, :, slot % page] = torch.cat([k[token], v[token]], 1)
        assert same_bits(results[0], expected)


class PagedStep(Call):
    """The pages lie in any order. What no token may see is poisoned."""

    function, written = staticmethod(paged_attention), ("out",)

    def __init__(self, device, dtype, lengths, *, heads=(4, 2), size=64, page=16, poisoned=True, **changes):
        counts = [-(-max(length, 0) // page) for length in lengths]
        owned = (1 + torch.randperm(sum(counts), dtype=torch.int32)).split(counts)
        table = torch.zeros(len(lengths), max(counts, default=0) + 1, dtype=torch.int32)
        for row, pages in zip(table, owned, strict=True):
            row[: len(pages)] = pages
        q = torch.randn(len(lengths), heads[0] + 1, size, device=device).to(dtype)[:, 1:]
        self.arguments = {
            "q": q,
            "cache": random_cache(device, dtype, 1 + sum(counts), heads[1], page, size),
            "table": table.to(device),
            "lengths": torch.tensor(lengths, dtype=torch.int32, device=device),
            "window": 2**40,
            "scale": 0.9 * size**-0.5,
            "softcap": 0.0,
            "out": q.new_full(q.shape, NAN),
        } | changes
        if poisoned:
            is_seen = torch.zeros(len(self["cache"]), page, dtype=torch.bool, device=device)
            for sample in range(len(lengths)):
                is_seen[self.seen_by(sample, **self.arguments)] = True
            self["cache"].transpose(1, 2)[~is_seen] = NAN

    @staticmethod
    def seen_by(sample, cache, table, lengths, window, **_):
        """Their pages, and their places in those."""
        page = cache.shape[2]
        length = min(max(int(lengths[sample]), 0), table.shape[1] * page)
        positions = torch.arange(max(length - window, 0), length, device=cache.device)
        return table[sample, positions // page].long().clamp(0, len(cache) - 1), positions % page

    def check(self, results, **given):
        [out], q = results, given["q"]
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        for sample in range(len(q)):
            rows = given["cache"].transpose(1, 2)[self.seen_by(sample, **given)]
            if not len(rows):
                assert not out[sample].any()
                continue
            ages = torch.arange(len(rows), device=q.device)[None]
            assert_attention(
                out[None, sample].contiguous(),
                q[None, sample],
                *rows.transpose(0, 1)[None].chunk(2, 3),
                ages,
                ages.new_tensor([len(rows)]),
                scale=given["scale"],
                softcap=given["softcap"],
                context=f"sample {sample}",
            )
