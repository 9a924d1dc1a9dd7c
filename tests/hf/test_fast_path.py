"""The fast path's loop, against transformers' own."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from checkpoints import CACHE, VOCABULARY, make_pair
from generating import DETAILED, STOCK, TOLERANCES, assert_as_stock, continued, errors_of, padded_prompt, turn
from kernels_py import FP8Cache, cuda_graphs, load_model
from kernels_py._hf.decode import decoder, generate, rings, steps
from kernels_py._hf.decode.generate import fast_path_of
from kernels_py._hf.decode.lane import Lane
from kernels_py._hf.decode.snapshot import Snapshot
from support import FP16, assert_same, refused, relative_error


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    torch.manual_seed(0)
    return {name: make_pair(tmp_path_factory.mktemp(name), "awq", name) for name in ("llama", "mistral")}


@pytest.fixture
def model(pairs, device):
    return load_model(pairs["llama"].packed, device=device)


@pytest.fixture
def twin(pairs, device):
    return pairs["llama"].twin(device)


class Streamer:
    def __init__(self, after_each=lambda count: None):
        self.seen, self.ends, self.after_each = [], 0, after_each

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.seen.append(tokens.reshape(len(tokens), -1))
        self.after_each(len(self.seen) - 1)

    def end(self):
        self.ends += 1


def test_plain_generate_chooses_the_best_tokens(model, twin, device, counts):
    prompt = padded_prompt(device)
    expected = turn(model, twin, prompt).sequences
    for _ in range(2):
        assert_same(model.generate(**prompt, max_new_tokens=9), expected)
    assert counts["steps"] == 24
    # The prompt's graph, and two kinds of step.
    assert (counts["captures"], counts["replays"]) == ((3, 2 + 22) if device.type == "cuda" else (0, 0))
    assert counts["tape replays"] == (20 if device.type == "cpu" else 0)  # each kind is run, then recorded
    assert_same(model.generate(**prompt, max_new_tokens=1), expected[:, :13])


def test_an_attention_of_the_users_own_sees_every_step(pairs, device, monkeypatch):
    seen, sdpa = [], transformers.AttentionInterface()["sdpa"]

    def attend(*arguments, **options):
        seen.append(1)
        return sdpa(*arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", attend)
    model = load_model(pairs["llama"].packed, device=device, attn_implementation="own")
    model.generate(**padded_prompt(device, [0]), min_new_tokens=5, max_new_tokens=5)
    assert len(seen) == 5 * model.config.num_hidden_layers


def test_from_pretrained_has_it_too(pairs, patched, counts):
    model = transformers.AutoModelForCausalLM.from_pretrained(pairs["llama"].packed)
    model.generate(**padded_prompt("cpu"), max_new_tokens=3)
    assert counts["steps"] == 2


@pytest.mark.parametrize("is_streamed", [False, True])
def test_finished_rows_are_padded_and_the_cache_ends_with_the_text(model, twin, device, is_streamed):
    prompt = padded_prompt(device)
    free = model.generate(**prompt, max_new_tokens=30)
    ends, streamer = [int(free[row, 12 + step]) for row, step in enumerate((2, 7, 4))], Streamer()
    options = {"max_new_tokens": 30, "eos_token_id": ends, "pad_token_id": 91}
    assert_as_stock(model, **prompt, **options)
    result = model.generate(
        **prompt, **options, return_dict_in_generate=True, streamer=streamer if is_streamed else None
    )
    is_over = torch.isin(free[:, 12:], free.new_tensor(ends)).cumsum(1).bool()
    count = int(is_over.all(0).nonzero()[0]) + 1
    padded = free[:, 12:].masked_fill(torch.nn.functional.pad(is_over, (1, -1)), 91)
    assert_same(result.sequences[:, 12:], padded[:, :count])
    assert result[CACHE].get_seq_length() == 11 + count
    if is_streamed:
        assert_same(torch.cat(streamer.seen, 1), result.sequences.cpu())
        assert streamer.ends == 1
    turn(model, twin, continued(prompt, result.sequences), result[CACHE])


def test_a_stopping_criterion_sees_what_it_would_in_the_stock_loop(model, device, counts):
    prompt, calls = padded_prompt(device), []

    def criterion(ids, scores, **_):
        calls.append((ids.shape[1], len(scores)))
        return ids.new_tensor([15, 18, 13]) <= ids.shape[1]

    options = {
        "stopping_criteria": [criterion],
        "eos_token_id": 200,
        "pad_token_id": 91,
        "max_new_tokens": 20,
    }
    result = model.generate(**prompt, **options, output_scores=True, return_dict_in_generate=True)
    assert calls == [(13 + i, 1 + i) for i in range(6)]
    assert (result.sequences[0, 15:] == 91).all()
    assert (result.sequences[2, 13:] == 91).all()
    assert_same(result.sequences[1], model.generate(**prompt, max_new_tokens=6)[1])
    assert counts["steps"] >= 10


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 6, "eos_token_id": list(range(40))},
        {"suppress_tokens": list(range(50))},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_stay_on_the_fast_path(model, device, counts, options):
    assert_as_stock(model, **padded_prompt(device), max_new_tokens=9, **options)
    assert counts["steps"] >= 6


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"output_hidden_states": True},
        {"use_cache": False},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"prefix_allowed_tokens_fn": lambda *_: [3, 4]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_take_the_stock_way(model, device, counts, options):
    call = padded_prompt(device) | options | {"max_new_tokens": 5, "return_dict_in_generate": True}
    got, expected = model.generate(**call), type(model).generate(model, **call)
    assert_same(got.sequences, expected.sequences)
    assert got.keys() == expected.keys()
    assert not counts


def test_prompts_of_other_kinds(model, twin, device, counts):
    prompt = padded_prompt(device)
    expected = turn(model, twin, prompt).sequences
    embeddings = model.get_input_embeddings()(prompt["input_ids"])
    assert_as_stock(
        model, inputs_embeds=embeddings, attention_mask=prompt["attention_mask"], max_new_tokens=9
    )
    on_the_cpu = {name: tensor.cpu() for name, tensor in prompt.items()}
    assert_same(model.generate(**on_the_cpu, max_new_tokens=9), expected.cpu())
    with torch.inference_mode():
        turn(model, twin, padded_prompt(device, (0, 1)), tokens=2)
    turn(model, twin, padded_prompt(device, (0, 1), 600), tokens=3)
    assert counts["steps"] == 3 * 8 + 1 + 2


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("kind", ["plain", "without a config", "static"])
def test_the_callers_cache_over_turns_with_holes(pairs, device, counts, name, kind):
    model, twin = load_model(pairs[name].packed, device=device), pairs[name].twin(device)
    cache = transformers.DynamicCache(config=model.config if kind == "plain" else None)
    cache = transformers.StaticCache(model.config, 64) if kind == "static" else cache
    prompt = padded_prompt(device)
    with cuda_graphs(model):
        for paddings in None, (2, 0, 1), None:
            result = turn(model, twin, prompt, cache)
            assert result[CACHE] is cache
            prompt = continued(prompt, result.sequences, paddings)
    # A window counts holes, so they cannot be moved out of it.
    assert counts["steps"] == (24 if name == "llama" else 16)


def test_results_belong_to_the_caller(model, device):
    def held(result):
        return [
            result.sequences,
            *result.logits,
            *(t for each in result[CACHE].layers for t in (each.keys, each.values)),
        ]

    first = model.generate(**padded_prompt(device), max_new_tokens=5, **DETAILED)
    before = copy.deepcopy(held(first))
    model.generate(**padded_prompt(device), max_new_tokens=9, **DETAILED)
    assert_same(held(first), before)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_long_reply_outgrows_its_lanes_and_laps_its_rings(pairs, device, monkeypatch, counts, name):
    for constant in "_LEAST_CAPACITY", "_LEAST_POSITIONS", "_HEADROOM":
        monkeypatch.setattr(decoder, constant, 4)
    for module in rings, steps:
        monkeypatch.setattr(module, "MOST_TOKENS", 32)
    model, twin = load_model(pairs[name].packed, device=device), pairs[name].twin(device)
    first = turn(model, twin, prompt := padded_prompt(device), tokens=60)
    assert_same(model.generate(**prompt, max_new_tokens=60), first.sequences)
    turn(model, twin, continued(prompt, first.sequences), first[CACHE])
    assert counts["steps"] == 2 * 59 + 8


@pytest.mark.parametrize("length", [None, 40], ids=["growing", "fixed"])
def test_the_fp8_cache(tmp_path, device, counts, length):
    model = load_model(make_pair(tmp_path, num_hidden_layers=1).packed, device=device)
    call = padded_prompt(device) | DETAILED | {"max_new_tokens": 9, "sequence_bias": [[[7], 1e4]]}
    got, expected = (
        model.generate(**call, **more, **{CACHE: FP8Cache(model.config, length)}) for more in ({}, STOCK)
    )
    [ours], [theirs] = got[CACHE].layers, expected[CACHE].layers
    assert_same(ours.values, theirs.values)
    # One rounding fewer in the rotation moves a few keys by an FP8 step.
    assert (ours.keys != theirs.keys).float().mean() < 0.01
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 0.03
    assert counts["steps"] == 8


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 0.6, "top_k": 9, "top_p": 0.8},
        {"min_p": 0.2},
        {"typical_p": 0.5, "top_k": 20},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_stock_distribution(model, device, options):
    """The second token, which a step chooses, after a first that is forced."""
    prompt, draws = torch.tensor([[5]], device=device), 2000
    call = options | {"do_sample": True, "max_new_tokens": 2, "forced_bos_token_id": 7}
    wanted = model.generate(prompt, **call, **STOCK, output_scores=True, return_dict_in_generate=True)
    expected = 250 * (draws // 250) * wanted.scores[1][0].double().softmax(0)
    tokens = torch.cat(
        [model.generate(prompt, **call, num_return_sequences=250) for _ in range(draws // 250)]
    )
    found, is_kept = tokens[:, 2].bincount(minlength=VOCABULARY), expected > 0
    assert not found[~is_kept].any()
    freedom = int(is_kept.sum()) - 1
    assert ((found - expected).square() / expected)[is_kept].sum() < freedom + 5 * (2 * freedom) ** 0.5 + 5


def test_a_seed_repeats_its_tokens_however_they_are_read(model, device):
    prompt = padded_prompt(device, (0,))

    def sampled(seed, **options):
        torch.manual_seed(seed)
        return model.generate(**prompt, max_new_tokens=20, do_sample=True, top_p=0.9, **options)

    assert_same(sampled(1), sampled(1))
    assert_same(sampled(1), sampled(1, streamer=Streamer()))
    assert not sampled(1).equal(sampled(2))
    assert len(sampled(1)[0, 12:].unique()) > 5


def test_greedy_search_draws_no_random_number(model, device):
    prompt, state = padded_prompt(device), torch.get_rng_state()
    model.generate(**prompt, max_new_tokens=3)
    assert_same(torch.get_rng_state(), state)


def test_sampling_from_nan_raises_and_the_next_call_works(model, twin, device):
    turn(model, twin, prompt := padded_prompt(device))
    weight = model.lm_head.weight.data
    saved, weight[3] = weight[3].clone(), torch.nan
    with pytest.raises(RuntimeError, match="cannot sample"):
        model.generate(**prompt, max_new_tokens=5, do_sample=True)
    weight[3] = saved
    turn(model, twin, prompt)


@pytest.mark.parametrize(
    ("name", "guesser"),
    [("llama", "lookup"), ("mistral", "lookup"), ("llama", "itself"), ("mistral", "another")],
)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 0.5}], ids=["plain", "penalty"])
def test_guesses_are_checked_in_one_step(pairs, device, counts, name, guesser, options):
    model, twin = load_model(pairs[name].packed, device=device), pairs[name].twin(device)
    prompt, streamer = padded_prompt(device, (0,), 40), Streamer()
    guessing = {"prompt_lookup_num_tokens": 8}
    if guesser != "lookup":
        assistant = load_model(pairs["llama"].packed, device=device)
        assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
        guessing = {"assistant_model": assistant}
    result = turn(
        model, twin, prompt, tokens=30, streamer=streamer, output_scores=True, **guessing, **options
    )
    assert_same(result.sequences[:, 40:], torch.stack(result.scores, 1).argmax(-1))
    assert_same(torch.cat(streamer.seen, 1), result.sequences.cpu())
    assert (result.sequences.shape[1], result[CACHE].get_seq_length()) == (70, 69)
    assert counts["steps"] > 0
    if guesser == "itself":
        assert len(streamer.seen) < 20
    end = int(result.sequences[0, 55])
    stopped = assert_as_stock(model, **prompt, max_new_tokens=30, eos_token_id=end, **guessing, **options)
    assert int(stopped[0, -1]) == end
    turn(model, twin, continued(prompt, result.sequences), result[CACHE])


def test_lookup_takes_a_repeating_text_in_few_steps(model, device, counts):
    options = {"max_new_tokens": 40, "sequence_bias": [[[7], 1e4]], "prompt_lookup_num_tokens": 8}
    result = model.generate(torch.tensor([[3] + [7] * 12], device=device), **options)
    assert result[0, 1:].tolist() == [7] * 52
    assert counts["steps"] == 5


def test_a_criterion_stops_in_the_middle_of_right_guesses(model, device):
    options = {"max_new_tokens": 40, "sequence_bias": [[[7], 1e4]], "prompt_lookup_num_tokens": 8}
    options["stopping_criteria"] = [lambda ids, *_, **__: ids.new_tensor([ids.shape[1] == 17]).bool()]
    result = model.generate(
        torch.tensor([[3] + [7] * 12], device=device), **options, return_dict_in_generate=True
    )
    assert (result.sequences.shape[1], result[CACHE].get_seq_length()) == (17, 16)


def test_an_interruption_leaves_the_callers_cache_as_the_stock_loop_does(model, twin, device):
    def interrupt(count):
        if count == 4:
            raise KeyboardInterrupt

    prompt, cache, streamer = padded_prompt(device), transformers.DynamicCache(), Streamer(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompt, max_new_tokens=9, streamer=streamer, **{CACHE: cache})
    assert cache.get_seq_length() == 15
    turn(model, twin, continued(prompt, torch.cat(streamer.seen, 1).to(device)), cache)


def test_a_criterion_that_reads_the_cache_finds_it_up_to_date(model, twin, device, counts):
    cache, copies = transformers.DynamicCache(), []

    def criterion(ids, *_, **__):
        if ids.shape[1] >= 16:
            copies.append(copy.deepcopy(cache))
        return ids.new_tensor([ids.shape[1] >= 16 and cache.get_seq_length() == 17] * len(ids)).bool()

    result = turn(model, twin, padded_prompt(device), cache, stopping_criteria=[criterion])
    assert [each.get_seq_length() for each in copies] == [15, 16, 17]
    assert (result.sequences.shape[1], type(cache.layers), counts["steps"]) == (18, list, 4)


def test_a_shallow_copy_and_a_custom_loop_get_the_right_model(model, device):
    other, prompt = copy.copy(model), padded_prompt(device)
    other.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert other.generate(**prompt).shape == (3, 14)
    assert model.generate(**prompt, max_new_tokens=1, custom_generate=lambda given, *_, **__: given) is model


def test_a_hook_sees_every_step_and_only_while_it_is_there(model, device, counts):
    prompt, seen = padded_prompt(device), []
    expected = model.generate(**prompt, max_new_tokens=16)
    recipe = fast_path_of(model).find()[0].recipe
    for module in model.model.layers[1].mlp.down_proj, model:
        with module.register_forward_hook(lambda hooked, *_: seen.append(hooked)):
            model.generate(**prompt, max_new_tokens=16)
        assert seen[-16:] == [module] * 16
    assert_same(model.generate(**prompt, max_new_tokens=16), expected)
    assert (len(seen), counts["steps"]) == (32, 30)
    assert fast_path_of(model).find()[0].recipe is recipe


EDITS = {
    "attribute": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 1e-3),
    "weight": lambda model, _: model.model.norm.weight.data.neg_(),
    "data": lambda model, _: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
    "module": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "order": lambda model, _: setattr(model.model, "layers", model.model.layers[::-1]),
    "config": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "function": lambda _, patch: patch.setattr(
        transformers.models.llama.modeling_llama, "rotate_half", lambda x: x
    ),
    "class": lambda model, patch: patch.setattr(type(model.model.layers[0]), "forward", lambda _, x, **__: x),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_between_calls(model, twin, device, monkeypatch, edit):
    before = turn(model, twin, prompt := padded_prompt(device))
    edit(model, monkeypatch), edit(twin, monkeypatch)
    assert not turn(model, twin, prompt).sequences.equal(before.sequences)


def test_a_move_to_where_it_is_keeps_the_graphs(model, device):
    before = fast_path_of(model).find()[0]
    assert fast_path_of(model.to(device).eval()).find()[0] is before
    assert fast_path_of(model.bfloat16()).find()[0] is not before


def test_a_model_that_failed_its_trial_is_tried_again_only_with_other_modules(tmp_path, monkeypatch):
    trials, find = [], generate.find_recipe
    monkeypatch.setattr(generate, "find_recipe", lambda model: trials.append(1) or find(model))
    model = load_model(make_pair(tmp_path, "exl2", "qwen3_moe").packed, device="cpu")
    for model.model.state in 1, 2:
        model.generate(**padded_prompt("cpu"), max_new_tokens=2)
    assert len(trials) == 1
    model.model.layers[0].mlp = torch.nn.Identity().eval()
    assert not isinstance(fast_path_of(model).find(), str)


@pytest.mark.parametrize("kind", ["awq", "act_order"])
def test_other_weights_are_loaded_between_calls(tmp_path, device, kind):
    first, second = make_pair(tmp_path / "a", kind), make_pair(tmp_path / "b", kind, shares_order=False)
    model = load_model(first.packed, device=device)
    turn(model, first.twin(device), padded_prompt(device))
    model.load_state_dict(load_model(second.packed, device="cpu").state_dict())
    turn(model, second.twin(device), padded_prompt(device))


def test_only_a_streamer_with_the_users_code_has_the_model_checked_at_each_step(model, device, monkeypatch):
    tokenizer, prompt = mock.Mock(**{"decode.return_value": ""}), padded_prompt(device, [0])
    stock, edited = (transformers.TextIteratorStreamer(tokenizer) for _ in range(2))
    edited.on_finalized_text = lambda *_, **__: None
    model.generate(**prompt, max_new_tokens=2)
    for streamer, checks in (stock, 1), (edited, 5), (Streamer(), 5):
        monkeypatch.setattr(Snapshot, "is_current", is_current := mock.Mock(return_value=True))
        model.generate(**prompt, max_new_tokens=5, streamer=streamer)
        assert is_current.call_count == checks
    nested = transformers.StoppingCriteriaList([lambda ids, *_, **__: ids.new_zeros(1).bool()])
    monkeypatch.setattr(Snapshot, "is_current", is_current := mock.Mock(return_value=True))
    model.generate(**prompt, max_new_tokens=5, stopping_criteria=[nested])
    assert is_current.call_count == 5


def test_an_adapter_that_is_switched_within_a_call(model, device, counts):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(model, config).eval()
    call = padded_prompt(device) | DETAILED | {"max_new_tokens": 9, "sequence_bias": [[[7], 1e4]]}

    def logits(last_step, **options):
        adapted.base_model.enable_adapter_layers()
        streamer = Streamer(lambda count: count == last_step and adapted.base_model.disable_adapter_layers())
        return torch.stack(adapted.generate(**call, streamer=streamer, **options).logits)

    whole, switched = logits(None), logits(4)
    assert relative_error(whole, logits(None, **STOCK)) < TOLERANCES[FP16]
    assert relative_error(switched, logits(4, **STOCK)) < TOLERANCES[FP16]
    assert_same(switched[:4], whole[:4])
    assert relative_error(switched[4], whole[4]) > 0.1
    assert counts["steps"] == 8 + 4


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_decodes_on_its_own_weights(model, twin, device, counts, duplicate):
    with cuda_graphs(model):
        turn(model, twin, prompt := padded_prompt(device))
        other = duplicate(model)
        model.lm_head.weight.data.zero_()
        turn(other, twin, prompt)
    assert counts["steps"] == 16


@pytest.mark.parametrize("dtype", [FP16, torch.float32], ids=["fp16", "fp32"])
def test_cuda_graphs_serves_a_dense_model_and_leaves_it_as_it_was(pairs, twin, device, counts, dtype):
    dense = transformers.AutoModelForCausalLM.from_pretrained(pairs["llama"].dense, dtype=dtype).to(device)
    prompt, names = padded_prompt(device), set(vars(dense))
    with cuda_graphs(dense):
        with cuda_graphs(dense):
            pass
        result = dense.generate(**prompt, max_new_tokens=9, **DETAILED)
    assert errors_of(twin, prompt, result).max() < TOLERANCES[FP16]
    assert (set(vars(dense)), counts["steps"]) == (names, 8)
    with refused("got Linear"), cuda_graphs(torch.nn.Linear(1, 1)):
        pass


def test_lanes_are_capped_and_freed_with_the_model(pairs, twin, device, monkeypatch):
    made, make = [], Lane.__init__
    monkeypatch.setattr(
        Lane, "__init__", lambda lane, *args: made.append(weakref.ref(lane)) or make(lane, *args)
    )
    model = load_model(pairs["llama"].packed, device=device)
    fast_path_of(model).find()[0]._cap = cap = 3_000_000

    def kept():
        gc.collect()
        return sum(lane().nbytes for lane in made if lane())

    for batch in 1, 2, 3, 4, 5, 20, 2:
        turn(model, twin, padded_prompt(device, [0] * batch), tokens=3)
        assert 0 < kept() <= cap
    model.to("cpu", torch.bfloat16)
    assert kept() == 0
    model.generate(**padded_prompt("cpu"), max_new_tokens=3)
    assert kept() > 0
    del model
    assert kept() == 0


def test_calls_of_mixed_sizes_from_eight_threads(model, device):
    draw, on_gpu = random.Random(0), device.type == "cuda"
    calls = [
        padded_prompt(device, [0] * draw.randint(1, 4), draw.randint(2, 40))
        | {"max_new_tokens": draw.randint(1, 12)}
        for _ in range(200 if on_gpu else 24)
    ]

    def run(call):
        stream = torch.cuda.Stream() if on_gpu and call["max_new_tokens"] % 2 else None
        with torch.cuda.stream(stream):
            torch.randn(1, device=device)  # which would raise during one of torch's own captures
            return model.generate(**call).cpu()

    def in_use():
        fast_path_of(model).find()[0].drop_lanes()
        gc.collect()
        if on_gpu:
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each thread and stream
        return on_gpu and torch.cuda.memory_allocated()

    before = in_use()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, calls))
    assert in_use() == before
    for call, result in zip(calls, results, strict=True):
        assert_same(result, run(call))
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert not on_gpu or torch.cuda.get_sync_debug_mode() == 0


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_without_memory_for_a_lane_the_stock_steps_run(model, twin, device, monkeypatch, counts):
    fast_path_of(model).find()

    with monkeypatch.context() as patch:
        patch.setattr(Lane, "__init__", run_out_of_memory)
        turn(model, twin, padded_prompt(device))
    assert not counts
    turn(model, twin, padded_prompt(device))
    assert counts["steps"] == 8


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("length", [12, 600])
def test_without_memory_for_a_larger_lane_the_stock_steps_go_on(
    pairs, device, monkeypatch, counts, name, length
):
    model, twin = load_model(pairs[name].packed, device=device), pairs[name].twin(device)
    prompt = padded_prompt(device, length=length)
    expected, make = turn(model, twin, prompt).sequences, Lane.__init__

    def make_one(*args):
        monkeypatch.setattr(Lane, "__init__", run_out_of_memory)
        make(*args)

    monkeypatch.setattr(steps, "capacity_for", lambda batch, needed, _: needed + 3)
    monkeypatch.setattr(Lane, "__init__", make_one)
    counts.clear()
    assert_same(
        assert_as_stock(model, **prompt, max_new_tokens=9)[:, : length + 4], expected[:, : length + 4]
    )
    assert counts["steps"] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["memory", "sync"])
def test_a_failed_capture_leaves_everything_usable(pairs, monkeypatch, counts, fault):
    model, twin = load_model(pairs["llama"].packed, device="cuda"), pairs["llama"].twin("cuda")
    advance, faults = Lane.advance, []

    def spoil(lane, count):
        if torch.cuda.is_current_stream_capturing() and not faults:
            faults.append(fault)
            torch.empty(2**42, device="cuda") if fault == "memory" else lane.lengths.tolist()
        advance(lane, count)

    monkeypatch.setattr(Lane, "advance", spoil)
    turn(model, twin, padded_prompt("cuda"))
    assert (faults, counts["captures"], counts["replays"]) == ([fault], 2, 6)
    assert torch.randn(9, device="cuda").isfinite().all()
