"""vLLM's quantization configs, which now hand each layer either to these kernels or to vLLM's own."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.models.utils import WeightsMapper

import kernels_py
from kernels_py._checkpoints.formats import FORMATS
from kernels_py._checkpoints.settings import Settings
from kernels_py._vllm import SWITCH, log
from kernels_py._vllm.experts import AwqKernelsMoEMethod
from kernels_py._vllm.linear import AwqKernelsLinearMethod
from kernels_py._vllm.matrix import Packing
from kernels_py._vllm.policy import is_forced, role_in

_DENSE = (type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod)


def _expect_a_gain_in_fp8(layer: nn.Module, packing: Packing) -> None:
    """Over vLLM's own method."""
    if isinstance(layer, RoutedExperts):
        raise ValueError("its experts would lose their FP8 activations")
    if FORMATS[packing.format].layout == "fp8" and not is_forced():
        raise ValueError("vLLM multiplies FP8 by FP8 itself")


class _Sharing:
    """Comes before one of vLLM's configs, which still decides which layers are quantized."""

    packed_modules_mapping: dict[str, list[str]]
    refusal: str | None = None  # vLLM's, of the whole checkpoint. It has then been given a plainer config.
    stated: Settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stock: Any = super()
        stated, refusal = copy.deepcopy(config), None
        try:
            made = stock.from_config(config)
        except ValueError as error:
            if (plain := cls._plainer(copy.deepcopy(stated))) == stated:
                raise
            made, refusal = stock.from_config(plain), str(error)
        made.stated, made.refusal = stated, refusal
        made._read_stated()
        return made

    @classmethod
    def _plainer(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Without what only these kernels can run."""
        return config

    def _read_stated(self) -> None:
        pass

    def _settings_of(self, layer: nn.Module, names: Sequence[str]) -> list[Settings]:
        """A config without per-layer rules for the layer, or one for each of its parts."""
        raise NotImplementedError

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        stock: Any = super()
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return stock.get_quant_method(layer, prefix)
        role = role_in(get_current_vllm_config())
        init_logger(log.name).info_once(
            f"vLLM uses the kernels of autoawq-kernels {kernels_py.__version__} {role}. "
            f"{SWITCH}=0 turns that off."
        )
        try:
            own, refusal = stock.get_quant_method(layer, prefix), self.refusal
        except Exception as error:  # its refusals are of many types
            own, refusal = None, f"{type(error).__name__}: {error}"
        else:
            if isinstance(own, _DENSE) or not (refusal or role.leads):
                return own

        def leave(reason: ValueError) -> Any:
            if refusal:
                raise ValueError(f"{refusal}\nNor can autoawq-kernels run {prefix}: {reason}") from reason
            log.debug("autoawq-kernels leaves %s to vLLM: %s", prefix, reason)
            return own

        try:
            packing = Packing.of(self._settings_of(layer, self._names_of(layer, prefix)))
            if packing.rule.has_fp8_tokens and not refusal:
                _expect_a_gain_in_fp8(layer, packing)
            if isinstance(layer, RoutedExperts):
                return AwqKernelsMoEMethod(layer, packing, has_rival=not refusal)
            return AwqKernelsLinearMethod(prefix, packing, leave, has_rival=not refusal)
        except ValueError as reason:
            return leave(reason)

    def _names_of(self, layer: nn.Module, prefix: str) -> list[str]:
        """The layer's own, and then its parts' in the checkpoint."""
        if isinstance(layer, RoutedExperts):
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            return [prefix, *(f"{prefix}.0.{part}" for part in parts if part)]
        stem, dot, last = prefix.rpartition(".")
        return [prefix, *(stem + dot + part for part in self.packed_modules_mapping.get(last, [last]))]


class AwqConfig(_Sharing, AutoAWQConfig):
    def _settings_of(self, layer: nn.Module, names: Sequence[str]) -> list[Settings]:
        return [{**self.stated, "quant_method": "awq", "dynamic": {}, "extra_config": {}}]


class GptqConfig(_Sharing, AutoGPTQConfig):
    @classmethod
    def _plainer(cls, config: dict[str, Any]) -> dict[str, Any]:
        for settings in config, *(config.get("dynamic") or {}).values():
            if isinstance(settings, dict):
                settings |= {key: key == "sym" for key in ("sym", "desc_act") if key in settings}
                settings |= {"bits": 4} if settings.get("bits") in (2, 3) else {}
        return config

    def _settings_of(self, layer: nn.Module, names: Sequence[str]) -> list[Settings]:
        rules = copy.copy(self)
        rules.dynamic = self.stated.get("dynamic") or {}
        whole, *parts = (get_dynamic_override(rules, name) for name in names)
        if False in parts:
            raise ValueError("the config leaves a part of it dense")
        usual = {**self.stated, "quant_method": "gptq", "dynamic": {}, "extra_config": {}}
        return [usual | (changes or whole or {}) for changes in parts]

    def get_checkpoint_weight_mapper(self) -> Any:
        """A vLLM without act-order drops every g_idx here."""
        rules = self.stated, *(self.stated.get("dynamic") or {}).values()
        if self.refusal and any(isinstance(each, dict) and each.get("desc_act") for each in rules):
            return WeightsMapper()
        return super().get_checkpoint_weight_mapper()


class CompressedConfig(_Sharing, CompressedTensorsConfig):
    @classmethod
    def _plainer(cls, config: dict[str, Any]) -> dict[str, Any]:
        for group in config.get("config_groups", {}).values():
            if (group.get("weights") or {}).get("actorder"):
                group["weights"]["actorder"] = None
        return config

    def _read_stated(self) -> None:
        """vLLM renames the targets later, so each one's scheme keeps what was taken out of it."""
        for group in self.stated["config_groups"].values() if self.refusal else ():
            for target in self.target_scheme_map.keys() & group["targets"]:
                self.target_scheme_map[target]["stated_actorder"] = group["weights"].get("actorder")

    def _settings_of(self, layer: nn.Module, names: Sequence[str]) -> list[Settings]:
        settings: list[Settings] = []
        for name in names[1:] if isinstance(layer, RoutedExperts) else names[:1]:
            if not (scheme := self.get_scheme_dict(layer, name)):
                raise ValueError(f"the config has no scheme for {name}")
            weights = scheme["weights"].model_dump(mode="json")
            weights["actorder"] = scheme.get("stated_actorder", weights.get("actorder"))
            inputs = scheme.get("input_activations") and scheme["input_activations"].model_dump(mode="json")
            group = {**scheme, "weights": weights, "input_activations": inputs, "targets": ["Linear"]}
            settings.append({**self.stated, "config_groups": {"its group": group}})
        return settings


CONFIGS = {
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), AwqConfig),
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), GptqConfig),
    "compressed-tensors": CompressedConfig,
}
