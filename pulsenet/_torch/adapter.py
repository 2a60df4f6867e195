"""A PEFT model's adapter, as PEFT saves it and loads it."""

import json
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.roles import ADAPTER_CONFIG, settings_in
from pulsenet._errors import UsageError
from pulsenet._torch.conversions import saved_form
from pulsenet._torch.fit import Fit, Offered
from pulsenet._torch.names import Tensors, named_tensors
from pulsenet._torch.placement import address, addresses
from pulsenet._torch.weights import ADAPTER_FILE, ADAPTER_PREFIX

# They change what an adapter does with tensors of the same names and shapes.
_SETTINGS = (
    *("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling"),
    *("trainable_token_indices", "token_indices", "alora_invocation_tokens"),
)

# For each model, whether PEFT saves its embeddings, and what that was decided from.
_embeddings: WeakKeyDictionary[Any, tuple[object, bool]] = WeakKeyDictionary()


def saved(model: Any) -> tuple[Tensors, bytes]:
    """The active adapter's tensors and config, as `save_pretrained` writes them."""
    config = _config(model)
    # PEFT may ask the Hub whether the vocabulary has changed, which is too slow for every step.
    grounds = config, getattr(getattr(model, "config", None), "vocab_size", None)
    if model not in _embeddings or _embeddings[model][0] != grounds:
        # PEFT gathers sharded tensors, and other ranks may not be here to join in.
        blank = {n: torch.empty(t.shape, device="meta") for n, t in model.state_dict().items()}
        state = partial(get_peft_model_state_dict, model, blank, _active(model))
        _embeddings[model] = grounds, state().keys() != state(save_embedding_layers=False).keys()
    return _prefixed(model, _state(model, _embeddings[model][1])), config


def fit(model: Any, folder: Folder) -> tuple[Tensors, Fit]:
    """The tensors that take a version's adapter. It may have the base's embeddings too."""
    _check_can_take(model, settings_in(folder.text(ADAPTER_CONFIG)))
    offered = Offered.by(folder.manifest, ADAPTER_FILE.__eq__)
    own = _state(model, with_embeddings=False)
    every = _prefixed(model, named_tensors(model))
    tensors = {name: every[name] for name in offered.tensors.keys() & every.keys()}
    tensors |= _prefixed(model, own)
    wanted, live = saved_form(None, tensors), addresses(model)

    def finish() -> None:
        """Hand over what PEFT gave only copies of, such as a learned prompt."""
        if any(each.numel() and address(each) not in live for each in own.values()):
            set_peft_model_state_dict(model, dict(own), _active(model))

    return tensors, Fit(offered, wanted, may_narrow=wanted.keys(), finish=finish)


def _check_can_take(model: Any, config: dict[str, Any]) -> None:
    own = json.loads(_config(model))
    for key in _SETTINGS:
        if key in config and (config[key] or None) != (own.get(key) or None):
            raise UsageError(
                f"The version's adapter has {key}={config[key]!r:.60}, and this one has "
                f"{own.get(key)!r:.60}, so no tensor was changed. Give one with the same config."
            )
    if any(isinstance(layer, BaseTunerLayer) and layer.merged for layer in model.modules()):
        raise UsageError("This model's adapter is merged. Call `unmerge_adapter` before `sync`.")


def _active(model: Any) -> str:
    names = model.active_adapters if isinstance(model, PeftModel) else model.active_adapters()
    if len(names) != 1:
        raise UsageError(f"{len(names)} adapters are active. Choose one with `set_adapter`.")
    return str(names[0])


def _state(model: Any, with_embeddings: bool) -> Tensors:
    state = get_peft_model_state_dict(
        model, adapter_name=_active(model), save_embedding_layers=with_embeddings
    )
    return named_tensors(state)


def _prefixed(model: Any, tensors: Tensors) -> Tensors:
    prefix = "" if isinstance(model, PeftModel) else ADAPTER_PREFIX
    return {prefix + name: each for name, each in tensors.items()}


def _config(model: Any) -> bytes:
    config = {**model.peft_config[_active(model)].to_dict(), "inference_mode": True}
    if isinstance(model, PeftModel) and config["task_type"] is None:
        kind = type(model.get_base_model())  # `AutoPeftModel` has nothing else to go by.
        config["auto_mapping"] = {
            "base_model_class": kind.__name__.removeprefix("FSDP"),
            "parent_library": kind.__module__,
        }
    return json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()  # It has sets.
