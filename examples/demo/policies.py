"""The two policies, behind one interface: a built-in toy, and any causal LLM from the Hub.

Both compute in FP32, because BF16 matrix products are slow on many CPUs. Their weights hold only
BF16 values, so they are what a BF16 engine would load.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional


class Policy(ABC):
    model: nn.Module

    @abstractmethod
    def encode(self, texts: list[str]) -> Tensor:
        """One row of tokens for each text. The task's texts are all of one length."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    @abstractmethod
    def logits(self, tokens: Tensor, last: int) -> Tensor:
        """The next token's logits, at the last few positions of each row."""


def load_policy(model_id: str | None) -> Policy:
    return HubPolicy(model_id) if model_id else ToyPolicy()


class HubPolicy(Policy):
    def __init__(self, model_id: str) -> None:
        # Imported here so that the toy runs without transformers.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model_id)
        self.model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)

    def encode(self, texts: list[str]) -> Tensor:
        return torch.tensor(self.tokenizer(texts).input_ids)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def logits(self, tokens: Tensor, last: int) -> Tensor:
        return self.model(tokens, logits_to_keep=last, use_cache=False).logits


class ToyPolicy(Policy):
    """A small transformer that reads digits and full stops, and skips every other character."""

    ALPHABET = "0123456789."

    def __init__(self) -> None:
        self.model = Transformer(vocabulary=len(self.ALPHABET), context=8, width=256, depth=4)

    def encode(self, texts: list[str]) -> Tensor:
        return torch.tensor(
            [[self.ALPHABET.index(c) for c in text if c in self.ALPHABET] for text in texts]
        )

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.ALPHABET[token] for token in tokens)

    def logits(self, tokens: Tensor, last: int) -> Tensor:
        return self.model(tokens)[:, -last:]


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        # The size of the weights decides how many an update moves in BF16. These are of the
        # order of a trained small LLM's. The larger head lets small updates show in the answers.
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.1)
        nn.init.normal_(self.head.weight, std=0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.token_embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(hidden)))


class Block(nn.Module):
    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
