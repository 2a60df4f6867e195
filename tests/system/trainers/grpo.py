"""A real TRL run, on a tiny model."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from system.trainers import models


def variety(completions, **_):
    return [len(set(completion)) for completion in completions]


def grpo(model, folder, callbacks, **options):
    options = {"max_steps": 3, "save_strategy": "no", "learning_rate": 1e-2, **options}
    return GRPOTrainer(
        model=model,
        processing_class=models.tokenizer(),
        reward_funcs=variety,
        train_dataset=Dataset.from_dict({"prompt": ["ab:", "cd:", "ef:", "gh:"]}),
        args=GRPOConfig(folder, max_completion_length=6, use_cpu=True, bf16=False, **options),
        callbacks=callbacks,
    )
