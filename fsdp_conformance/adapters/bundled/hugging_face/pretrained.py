"""Lets `from_pretrained` load any model. Importing this file imports Transformers."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.distributed import DistributedConfig

#: What the names of the model's modules and tensors start with, once it is loaded.
PREFIX = "inner."


class Loadable(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config: PreTrainedConfig, inner: nn.Module) -> None:
        super().__init__(config)
        self._tied_weights_keys = _ties(inner)
        self._unsaved = {
            module: {name: module._buffers[name] for name in module._non_persistent_buffers_set}
            for module in inner.modules()
        }
        self.inner = inner.to("meta")
        for module in inner.modules():  # as in a model that has just been built there
            vars(module).pop("_is_hf_initialized", None)
        self.post_init()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def get_input_embeddings(self) -> Any:
        return next((each for each in self.modules() if isinstance(each, nn.Embedding)), None)

    def get_output_embeddings(self) -> nn.Module | None:
        """Transformers rewrites the plan for a head that is tied to the embedding."""
        for tie in self.all_tied_weights_keys.items():
            head, source = (self.get_submodule(name.rpartition(".")[0]) for name in tie)
            if source is self.get_input_embeddings():
                return head
        return None

    def _init_weights(self, module: nn.Module) -> None:
        """A model of Transformers computes here the buffers that no checkpoint has."""
        for name, value in self._unsaved.get(module, {}).items():
            if value is not None:
                module.get_buffer(name).copy_(value)


def load_sharded(model: nn.Module, **distributed: Any) -> nn.Module:
    """Loads the model's present weights into it again, sharded by a `DistributedConfig`."""
    state = {PREFIX + name: tensor.cpu() for name, tensor in model.state_dict().items()}
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    modes = {module: module.training for module in model.modules()}
    loaded = Loadable.from_pretrained(
        None,
        model,
        config=PreTrainedConfig.from_dict({"tie_word_embeddings": True}),
        state_dict=state,
        use_kernels=False,
        dtype=next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32),
        distributed_config=DistributedConfig(**distributed),
    )
    # Users can do both only now: it returns every weight trainable, and every module in evaluation mode.
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    for module, is_training in {loaded: modes[model], **modes}.items():
        module.training = is_training
    return loaded


def _ties(model: nn.Module) -> dict[str, str]:
    """The further names of each tied weight, with its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {PREFIX + name: PREFIX + first[each] for name, each in named if name != first[each]}
