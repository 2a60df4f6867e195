"""The vLLM plug-in: `vllm serve MODEL --worker-extension-cls pulsenet.vllm.Worker`.

That name is public. The methods are for the node alone, which calls them on every rank.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from pulsenet._errors import PulsenetError
from pulsenet._torch.patcher import Patcher

__all__ = ["Worker"]

P = ParamSpec("P")
_Answer = dict[str, Any]

_background = ThreadPoolExecutor(1, "pulsenet-staging")


def _answering(method: Callable[P, _Answer]) -> Callable[P, _Answer]:
    """Turn errors into answers. Once a rank raises, vLLM pairs replies with the wrong calls."""

    @wraps(method)
    def answer(*arguments: P.args, **keywords: P.kwargs) -> _Answer:
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            return {"error": str(error) if isinstance(error, PulsenetError) else repr(error)}

    return answer


class Worker:
    """The worker extension. vLLM makes it a base of its own worker, which is `self`."""

    _pulsenet_patcher: Patcher | None = None
    _pulsenet_staging: Future[_Answer] | None = None
    _pulsenet_patched = "", ""
    _pulsenet_staged_on = ""  # The folder that the engine had loaded last by then.

    @_answering
    def pulsenet_describe(self: Any) -> _Answer:
        text = self.vllm_config.model_config.hf_config.to_json_string(use_diff=False)
        config = json.loads(text, parse_constant=lambda _: None)
        found = {"config": config, "is_tied": _is_tied(self.get_model()), "cwd": str(Path.cwd())}
        return {**found, **self.pulsenet_weights()}

    @_answering
    def pulsenet_weights(self: Any) -> _Answer:
        """Say which folder the engine loaded last, and the hash that it was patched to since."""
        loaded, (before, state) = self.vllm_config.model_config.model, self._pulsenet_patched
        if loaded != self._pulsenet_staged_on:  # It went in whole, so free the device's memory.
            self._pulsenet_staging = None
        return {"weights": f"{loaded} {state if loaded == before else ''}"}

    @_answering
    def pulsenet_stage(
        self: Any, changes: str, digest: str, folder: str, base: str, target: str
    ) -> _Answer:
        self._pulsenet_staging = None
        self._pulsenet_staged_on = self.vllm_config.model_config.model
        _check_plain(self.vllm_config)
        _refresher(self)  # If this vLLM lacks it, now is the time to find out.
        model = self.get_model()
        patcher = self._pulsenet_patcher or Patcher(model, model.load_weights)

        @_answering  # An exception in the future would keep the whole old version mapped.
        def stage() -> _Answer:
            return {"staged": patcher.stage(Path(changes), digest, Path(folder), base, target)}

        self._pulsenet_patcher, self._pulsenet_staging = patcher, _background.submit(stage)
        return {"is_working": True}

    @_answering
    def pulsenet_check(self: Any) -> _Answer:
        if not self._pulsenet_staging.done():
            return {"is_working": True}
        result = self._pulsenet_staging.result()
        return result if "error" in result else {"untaken": result["staged"].untaken}

    @_answering
    def pulsenet_apply(self: Any) -> _Answer:
        staging, self._pulsenet_staging = self._pulsenet_staging, None
        self._pulsenet_patcher.apply(staged := staging.result(timeout=0)["staged"])
        _refresher(self)()
        self._pulsenet_patched = self.vllm_config.model_config.model, staged.target
        return {}


def _is_tied(model: Any) -> bool | None:
    """Whether the head shares another's weight, if this rank has both ends of the model."""
    named = dict(model.named_parameters(remove_duplicate=False))
    heads = [each for name, each in named.items() if name.endswith("lm_head.weight")]
    embeddings = [each for name, each in named.items() if name.endswith("embed_tokens.weight")]
    if not (heads and embeddings):
        return None
    return any(heads[0].data_ptr() == each.data_ptr() for each in embeddings)


def _check_plain(config: Any) -> None:
    """Refuse an engine that keeps weights in a form, or in a place, that a patch would miss."""
    for feature, is_on in (
        ("quantization", config.model_config.quantization),
        ("LoRA", config.lora_config),
        ("expert load balancing", config.parallel_config.enable_eplb),
        ("offloading", config.offload_config.prefetch.offload_group_size),
    ):
        if is_on:
            raise PulsenetError(f"It cannot patch an engine that uses {feature}.")


def _refresher(worker: Any) -> Callable[[], None]:
    """Return what vLLM itself runs after it writes weights in their running form."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
    from vllm.model_executor.utils import weights_already_processed

    refresh_drafts = worker.model_runner.on_target_weights_replaced

    def refresh() -> None:
        with set_current_vllm_config(worker.vllm_config), weights_already_processed():
            finalize_model_weights(worker.get_model())
        refresh_drafts()

    return refresh
