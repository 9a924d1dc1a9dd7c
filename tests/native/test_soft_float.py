import torch

from host_program import needs_compiler, run_program


@needs_compiler
def test_hips_roundings_agree_with_torchs_at_and_beside_every_tie(tmp_path):
    low_halves = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (torch.arange(1 << 16)[:, None] << 16 | low_halves).flatten().int().view(torch.float32)
    printed = run_program(tmp_path, "soft_float_test.cpp", given=values.numpy().tobytes())
    bfloat16, e5m2 = torch.frombuffer(bytearray(printed), dtype=torch.int16).view(-1, 2).T

    is_number = ~values.isnan()
    assert torch.equal(bfloat16[is_number], values[is_number].bfloat16().view(torch.int16))
    assert bfloat16[~is_number].view(torch.bfloat16).isnan().all()
    saturated = values.clamp(-57344, 57344).to(torch.float8_e5m2).view(torch.uint8)
    assert torch.equal(e5m2, torch.where(is_number, saturated, 0x7F).short())
