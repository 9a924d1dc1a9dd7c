"""What a handle owns, how long it lives, and which tensors it refuses."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import exl_ext
import exlv2_ext
import kinds
import packers
from kernels_py.compat._handles import EXL
from support import FP16, NONE, assert_same, refused

KINDS = kinds.only("gptq", "gptq-v2", "act-order", "act-order-v2", "exl2")
each_handle_kind = kinds.each_kind(KINDS | kinds.only("uneven"))


class Client(nn.Module):
    """Holds its tensors and a handle, and never frees it, as the clients' layers do."""

    def __init__(self, layer):
        super().__init__()
        tensors = [tensor.clone() for tensor in layer.packed]
        for name, tensor in zip(layer.packed._fields, tensors, strict=True):
            self.register_buffer(name, tensor)
        self.handle, self.n, self.is_v1 = layer.make_handle(*tensors), layer.n, layer.family is EXL

    def forward(self, x):
        out = x.new_empty(x.shape[0], self.n)
        if self.is_v1:
            exl_ext.q4_matmul(x, self.handle, out)
        else:
            exlv2_ext.gemm_half_q_half(x, self.handle, out, False)
        return out


def assert_computes(client, layer):
    x = layer.small_integers(3)
    assert_same(client(x), layer.expected(x))


def watch_memory(client):
    """Weak references to the storage of every tensor that the handle holds."""
    tensors = [value for value in vars(client.handle.owner.matrix).values() if torch.is_tensor(value)]
    return [weakref.ref(tensor.untyped_storage()) for tensor in tensors]


@pytest.fixture
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_cycle_collector")
def test_a_handle_keeps_its_tensors_exactly_as_long_as_it_is_held(device):
    for kind in KINDS.values():
        layer = kind(256, 64, 32, device, exact=True)
        client = Client(layer)
        storages, number = watch_memory(client), int(client.handle)
        client._buffers.clear()
        assert all(storage() is not None for storage in storages)
        assert_computes(client, layer)
        client.handle = number
        assert all(storage() is None for storage in storages)
        with refused(f"got {number}, which names none"):
            client(layer.small_integers(1))


@pytest.mark.gpu
@pytest.mark.usefixtures("no_cycle_collector")
def test_dropping_a_model_returns_all_its_gpu_memory():
    layers = [kind(512, 256, 128, "cuda") for kind in (*KINDS.values(), kinds.Uneven)]
    inputs = [layers[0].normal(m) for m in (1, 300)]
    before = torch.cuda.memory_allocated()
    model = nn.ModuleList(map(Client, layers))
    outputs = [client(x) for client in model for x in inputs]
    assert torch.cuda.memory_allocated() > before
    del model, outputs
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.usefixtures("no_cycle_collector")
@kinds.each_kind(KINDS)
def test_making_a_handle_allocates_only_tables_and_the_sorted_copy(kind):
    layer = kind(8192, 4096, 128, "cuda")
    sorted_copy = layer.packed[0].nbytes if issubclass(kind, kinds.ActOrder) else 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # allocated bytes are rounded up
    handle = layer.make_handle(*layer.packed)
    stats, tables = torch.cuda.memory_stats(), 32 * layer.k
    assert stats["requested_bytes.all.current"] - before <= sorted_copy + tables
    assert stats["requested_bytes.all.peak"] - before <= 1.6 * sorted_copy + tables
    assert isinstance(handle, int)


@each_handle_kind
def test_making_a_handle_modifies_no_weights_and_shares_those_in_order(device, kind):
    layer = kind(256, 64, 32, device, exact=True)
    client = Client(layer)
    assert_same(list(client.buffers()), list(layer.packed))
    if not issubclass(kind, kinds.ActOrder):
        weights = next(client.buffers()).untyped_storage()
        assert any(storage() is weights for storage in watch_memory(client))


@pytest.mark.parametrize("kind", [kinds.Gptq, kinds.GptqV2])
def test_a_g_idx_in_order_needs_no_copy(device, kind):
    layer = kind(320, 64, 128, device, exact=True)
    layer.g_idx = layer.group_of_row.int()
    client = Client(layer)
    assert_computes(client, layer)
    assert {storage().data_ptr() for storage in watch_memory(client)} == {
        t.data_ptr() for t in client.buffers()
    }


@each_handle_kind
def test_a_plain_int_works_while_the_handle_is_held(kind):
    layer = kind(256, 64, 32, "cpu", exact=True)
    client = Client(layer)
    held, client.handle = client.handle, int(client.handle)
    assert type(client.handle) is int
    assert client.handle == held
    assert_computes(client, layer)


def test_cleanup_frees_the_handles_of_exl_ext_and_no_others(device):
    layers = [kind(256, 64, 32, device, exact=True) for kind in (kinds.ActOrder, kinds.GptqV2)]
    first, second = map(Client, layers)
    storages = watch_memory(first)
    first._buffers.clear()
    exl_ext.cleanup_buffers_cuda()
    assert_computes(first, layers[0])
    exl_ext.cleanup()
    exl_ext.cleanup()
    assert all(storage() is None for storage in storages)
    assert_computes(Client(layers[0]), layers[0])
    assert_computes(second, layers[1])
    for stale in first, copy.deepcopy(first):
        with refused("handle: expected a live handle of exl_ext, got one that has been freed"):
            stale(layers[0].normal(1))


def test_scratch_buffers_are_not_kept():
    scratch = torch.empty(64, 64, dtype=FP16)
    watched, layer = weakref.ref(scratch), kinds.Gptq(64, 8, 32, "cpu")
    exl_ext.prepare_buffers(torch.device("cpu"), scratch, scratch)
    handle = exlv2_ext.make_q_matrix(layer.packed[0], *[NONE] * 5, *layer.packed[1:], NONE, scratch)
    del scratch
    assert handle
    assert watched() is None


def test_foreign_handles_are_refused():
    first, second = kinds.Gptq(64, 8, 32, "cpu"), kinds.GptqV2(64, 8, 32, "cpu")
    x, out = first.normal(1), torch.empty(1, 8, dtype=FP16)
    for layer, handle, message in [
        (first, second.handle, "expected a live handle of exl_ext, got one of exlv2_ext"),
        (second, first.handle, "expected a live handle of exlv2_ext, got one of exl_ext"),
        (first, int(second.handle), "which names none"),
        (second, 0, "got 0, which names none"),
        (first, None, "handle: expected an int, got NoneType"),
    ]:
        with refused(message):
            layer.into(x, handle, out)


@each_handle_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_model_has_a_handle_of_its_own(device, kind, clone):
    layer = kind(256, 64, 32, device, exact=True)
    client = Client(layer)
    copied = clone(client)
    assert copied.handle != client.handle
    for buffer in client.buffers():
        buffer.zero_()
    assert_computes(copied, layer)


def test_a_deep_copy_shares_weights_with_its_own_handle():
    copied = copy.deepcopy(Client(kinds.Gptq(64, 8, 32, "cpu")))
    assert {storage().data_ptr() for storage in watch_memory(copied)} == {
        t.data_ptr() for t in copied.buffers()
    }


@pytest.mark.parametrize("as_plain_int", [False, True])
def test_one_compiled_function_serves_each_model_its_own_weights(device, as_plain_int):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda model, x: [each(x) for each in model], fullgraph=True, backend="aot_eager"
    )
    for _ in range(2):
        layers = [
            kind(256, 64, 32, device, exact=True) for kind in (kinds.Gptq, kinds.ActOrderV2, kinds.Exl2)
        ]
        model, x = nn.ModuleList(map(Client, layers)), layers[0].small_integers(3)
        for client in model if as_plain_int else ():
            client.held, client.handle = client.handle, int(client.handle)
        assert_same(compiled(model, x), [layer.expected(x) for layer in layers])


def test_a_compiled_call_does_not_outlive_cleanup():
    torch.compiler.reset()
    layer = kinds.Gptq(256, 64, 32, "cpu", exact=True)
    compiled = torch.compile(Client(layer), backend="aot_eager")
    assert_computes(compiled, layer)
    exl_ext.cleanup()
    with refused("one that has been freed"):
        compiled(layer.small_integers(3))


@pytest.mark.parametrize(("kind", "group_size"), [(kinds.Gptq, 96), (kinds.GptqV2, 128)])
def test_each_module_has_its_own_rule_for_two_groups_in_192_rows(device, kind, group_size):
    layer = kind(192, 8, group_size, device, exact=True)
    assert_computes(Client(layer), layer)


@pytest.mark.parametrize(("k", "group_size"), [(960, 128), (576, 128), (2880, 128), (200, 64), (960, 96)])
def test_exl_ext_takes_the_power_of_two_where_equal_groups_would_be_odd(device, k, group_size):
    layer = kinds.Gptq(k, 8, group_size, device, exact=True)
    out = torch.empty(3, 8, dtype=FP16, device=device)
    x = layer.small_integers(3)
    exl_ext.q4_matmul(x, exl_ext.make_q4(*layer.packed, None, x.get_device()), out)
    assert_same(out, layer.expected(x))


@pytest.mark.parametrize(
    "sizes",
    [(0, 64), (64, 0), (1, 63), (20, 0, 3, 41), (1,) * 60 + (4,), (1, 0) * 64, (10, 10, 10, 34)],
    ids=len,
)
def test_groups_of_any_sizes(device, sizes):
    codes, zeros = torch.randint(16, (64, 8)), torch.randint(16, (len(sizes), 8))
    scales = (0.5 ** torch.randint(4, zeros.shape)).half()
    g_idx = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(64)].int()
    packed = [tensor.to(device) for tensor in packers.gptq(codes, scales, zeros)]
    if not g_idx.any():
        with refused("or no g_idx if the rows are in order, got all zeros"):
            exl_ext.make_q4(*packed, g_idx, packed[0].get_device())
        return
    out = torch.eye(64, dtype=FP16, device=device)
    exl_ext.q4_matmul(out, exl_ext.make_q4(*packed, g_idx, packed[0].get_device()), out[:, :8])
    assert_same(out[:, :8].cpu(), (codes - zeros[g_idx]) * scales[g_idx])


def test_act_order_fills_the_permutations_as_unsigned_numbers(device):
    layer = kinds.ActOrderV2(40960, 8, 128, device, exact=True)
    perm, invperm = torch.empty((2, layer.k), dtype=torch.int16, device=device)
    qweight, *rest = layer.packed
    exlv2_ext.make_q_matrix(qweight, perm, invperm, None, None, None, *rest, layer.g_idx, None)
    groups = layer.g_idx.tolist()
    expected = sorted(range(layer.k), key=groups.__getitem__)
    assert [index % 2**16 for index in perm.tolist()] == expected
    assert_same((invperm.long() % 2**16)[expected], torch.arange(layer.k, device=device))


def test_exl2_indices_past_32767_are_unsigned(device):
    layer = kinds.Exl2(2**16, 8, 128, device, exact=True)
    rows = torch.tensor([0, 32767, 32768, 65535], device=device)
    x = nn.functional.one_hot(rows, layer.k).half()
    assert_same(Client(layer)(x), layer.dense[rows].half())


def test_an_exl2_matrix_worked_out_on_paper(device):
    """Two 8-bit groups of 4 rows, then one of 3 bits that ends within its second word."""
    words = [0x8382817F, 0xFF000180, 0b11_111_110_101_100_011_010_001_000_111_000, 0b101_0]
    q_weight = torch.tensor(words, device=device).int()[:, None].repeat(1, 8)
    q_scale = torch.tensor([[0], [0x11111111], [-1]], dtype=torch.int32, device=device)
    q_scale_max = torch.tensor([2**-2, 2**-4, 2**-24], dtype=FP16, device=device)
    q_groups, order = torch.tensor([8, 0, 8, 1, 3, 2]).short(), torch.arange(20).flip(0).short()
    handle = exlv2_ext.make_q_matrix(q_weight, order, order, q_scale, q_scale_max, q_groups, *[NONE] * 4)
    out = torch.empty(20, 8, dtype=FP16, device=device)
    exlv2_ext.gemm_half_q_half(torch.eye(20, dtype=FP16, device=device), handle, out, False)
    stored = [value / 4 for value in (-1, 1, 2, 3, 0, -127, -128, 127)]
    stored += [(code - 4) * 2**-16 for code in (0, 7, 0, 1, 2, 3, 4, 5, 6, 7, 3, 5)]
    assert out.T.tolist() == [stored[::-1]] * 8


def replacing(index, value):
    return lambda tensor: tensor.index_fill(0, torch.tensor(index, device=tensor.device), value)


BAD_GPTQ = [
    ("g_idx", replacing(5, 4), "g_idx: expected values from 0 to 3, got 0 to 4"),
    ("g_idx", replacing(5, -1), "g_idx: expected values from 0 to 3, got -1 to 3"),
    ("g_idx", lambda t: t[:-1], "g_idx: expected shape [128], got [127]"),
    ("g_idx", lambda t: t.float(), "g_idx: expected int16 or int32 or int64, got float32"),
    ("g_idx", lambda t: t.tolist(), "g_idx: expected a tensor, got list"),
    ("g_idx", torch.zeros_like, "got all zeros"),
    ("qweight", lambda t: t.long(), "qweight: expected int32, got int64"),
    ("qweight", lambda t: t[:, :12], "with K > 0 and N a multiple of 8, got [16, 12]"),
    ("qweight", lambda _: None, "weight: expected a tensor, got None"),
    ("scales", lambda t: t[:, :8], "scales: expected shape [4, 16], got [4, 8]"),
    ("scales", lambda t: t[:0], "with at least one group, got [0, 16]"),
    ("scales", lambda _: NONE, "scales: expected a tensor with data, got a meta tensor"),
    ("qzeros", lambda t: t[:3], "qzeros: expected shape [4, 2], got [3, 2]"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_GPTQ, ids=[message for *_, message in BAD_GPTQ])
def test_inconsistent_gptq_tensors_are_refused(device, name, spoil, message):
    layer = kinds.ActOrderV2(128, 16, 32, device)
    good = {**layer.packed._asdict(), "g_idx": layer.g_idx}
    qweight, *rest = (good | {name: spoil(good[name])}).values()
    with refused(message):
        exl_ext.make_q4(qweight, *rest, good["qweight"].get_device())
    with refused(message):
        exlv2_ext.make_q_matrix(qweight, *[NONE] * 5, *rest, NONE)


def test_other_gptq_refusals(device):
    layer = kinds.ActOrder(128, 16, 32, device)
    qweight, qzeros, scales = layer.packed
    with refused(f"device: expected {qweight.get_device()}, for qweight on {qweight.device}, got 99"):
        exl_ext.make_q4(*layer.packed, NONE, 99)
    with refused("in equal groups or ones of a power of two, got 3"):
        exl_ext.make_q4(qweight, qzeros[:3], scales[:3], NONE, qweight.get_device())
    perm = torch.zeros(128, dtype=torch.int16, device=device)
    with refused("q_invperm: expected shape [128], got [64]"):
        exlv2_ext.make_q_matrix(qweight, perm, perm[:64], NONE, NONE, NONE, qzeros, scales, layer.g_idx, NONE)
    assert not perm.any()


# The groups are 32 rows each of 8, 5 and 3 bits, and start at rows 0, 8 and 13 of 16.
BAD_EXL2 = [
    ("q_groups", replacing(2, 7), "q_groups: expected widths of 2, 3, 4, 5, 6 or 8 bits, got 7 in group 1"),
    ("q_groups", replacing(0, 0), "got 0 in group 0"),
    ("q_groups", replacing(1, 1), "expected a first group that starts at row 0 of q_weight, got 1"),
    ("q_groups", replacing(5, 16), "expected groups that start within the 16 rows of q_weight, got 16"),
    ("q_groups", replacing(5, -1), "got 65535"),
    ("q_groups", replacing(5, 8), "expected groups that start in increasing order, got 8 after 8"),
    ("q_groups", replacing(5, 12), "expected groups of whole codes, got 4 words of 5 bits in group 1"),
    ("q_groups", replacing(0, 4), "expected groups that hold the 96 rows of q_invperm, got 128"),
    ("q_groups", lambda t: t[:4], "q_groups: expected shape [6], got [4]"),
    ("q_groups", lambda _: NONE, "q_groups: expected a tensor with data, got a meta tensor"),
    ("q_weight", lambda t: t[:-1], "expected groups that hold the 96 rows of q_invperm, got 85"),
    ("q_weight", lambda t: t[:, :4], "with R > 0 and N a multiple of 8, got [16, 4]"),
    ("q_perm", lambda t: t.clamp(min=1), "q_perm: expected a permutation of 0 to 95, got indices without 0"),
    ("q_perm", lambda t: t.roll(1), "q_perm: expected the inverse of q_invperm, got another permutation"),
    ("q_perm", lambda t: t[1:], "q_perm: expected shape [96], got [95]"),
    ("q_invperm", lambda t: t - 1, "q_invperm: expected a permutation of 0 to 95, got indices without 95"),
    ("q_invperm", lambda _: None, "q_invperm: expected a tensor, got None"),
    ("q_scale", lambda t: t[:, :1], "q_scale: expected shape [groups, 2], got [3, 1]"),
    ("q_scale_max", lambda t: t[:2], "q_scale_max: expected shape [3], got [2]"),
    ("q_scale_max", lambda t: t.float(), "q_scale_max: expected float16 or bfloat16, got float32"),
    ("q_scale_max", replacing(1, -0.5), "expected finite values below 0.5 once divided by 256, got 0.5"),
    ("q_scale_max", replacing(1, float("nan")), "once divided by 256, got nan"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_EXL2, ids=[message for *_, message in BAD_EXL2])
def test_inconsistent_exl2_tensors_are_refused(device, name, spoil, message):
    layer = kinds.Exl2(96, 16, 32, device)
    assert layer.packed.q_groups.tolist() == [8, 0, 5, 8, 3, 13]
    with refused(message):
        layer.make_handle(*layer.packed._replace(**{name: spoil(getattr(layer.packed, name))}))
