"""Sampling, a supervised start and GRPO. Nothing here knows about pulsenet."""

import torch
from torch import Tensor, nn

import task
from policies import Policy

LEARNING_RATE = 3e-6
GROUP_SIZE = 8


@torch.no_grad()
def sample(policy: Policy, questions: list[str]) -> Tensor:
    """A group of rollouts for each question, as rows of question and answer tokens."""
    tokens = policy.encode(questions).repeat_interleave(GROUP_SIZE, dim=0)
    for _ in range(task.ANSWER_TOKENS):
        probabilities = policy.logits(tokens, last=1)[:, 0].softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], dim=1)
    return tokens


def supervised_start(policy: Policy, steps: int = 80, batch_size: int = 32) -> None:
    """Teach the form of an answer from random guesses. Only the reward says which is right."""
    optimizer = torch.optim.AdamW(policy.model.parameters(), 2e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        questions = [task.question() for _ in range(batch_size)]
        tokens = policy.encode([question + task.guess(question) for question in questions])
        (-_log_likelihood(policy, tokens).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


class Grpo:
    """On-policy GRPO in mixed precision: AdamW moves FP32 master weights, the policy is BF16."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.master = {weight: weight.detach().clone() for weight in policy.model.parameters()}
        self.optimizer = torch.optim.AdamW(
            self.master.values(), LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )
        self._round_to_bf16()

    def step(self, questions: list[str], rollouts: Tensor) -> float:
        """Learn from what `sample` made of the questions, and return its mean reward."""
        answers = rollouts[:, -task.ANSWER_TOKENS :].unflatten(0, (-1, GROUP_SIZE)).tolist()
        rewards = torch.tensor(
            [
                [task.reward(question, self.policy.decode(answer)) for answer in group]
                for question, group in zip(questions, answers, strict=True)
            ]
        )
        deviation, mean = torch.std_mean(rewards, dim=1, keepdim=True)
        advantages = ((rewards - mean) / (deviation + 1e-6)).flatten()
        (-(advantages * _log_likelihood(self.policy, rollouts)).mean()).backward()

        for weight, master in self.master.items():
            master.grad, weight.grad = weight.grad, None
        nn.utils.clip_grad_norm_(self.master.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._round_to_bf16()
        return rewards.mean().item()

    @torch.no_grad()
    def _round_to_bf16(self) -> None:
        # Most updates are too small to survive this rounding, which is why patches are sparse.
        for weight, master in self.master.items():
            weight.copy_(master.bfloat16())


def _log_likelihood(policy: Policy, tokens: Tensor) -> Tensor:
    """The log-probability of each row's answer, given its question."""
    logits = policy.logits(tokens[:, :-1], last=task.ANSWER_TOKENS)
    answers = tokens[:, -task.ANSWER_TOKENS :, None]
    return logits.log_softmax(-1).gather(2, answers).sum((1, 2))
