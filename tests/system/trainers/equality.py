"""A small RL run whose rollouts come from a second model, however that is kept up to date."""

import copy
from typing import NamedTuple

import torch

from system.trainers.bits import bits


class Run(NamedTuple):
    rollouts: list
    losses: list
    weights: dict


def train(start, feed, steps, rate):
    """`feed(learner, actor)` brings the BF16 actor to the FP32 learner's weights."""
    learner, actor = copy.deepcopy(start).float(), copy.deepcopy(start).bfloat16().eval()
    optimizer = torch.optim.AdamW(learner.parameters(), rate)
    torch.manual_seed(0)
    prompts, rollouts, losses = torch.randint(2, 30, (4, 3)), [], []
    for _ in range(steps):
        feed(learner, actor)
        tokens = actor.generate(prompts, do_sample=True, min_new_tokens=6, max_new_tokens=6)
        with torch.no_grad():
            sampled = _log_likelihood(actor, tokens)
        rewards = (tokens % 2).float().mean(1)
        ratios = (_log_likelihood(learner, tokens) - sampled).exp()
        loss = -(ratios * (rewards - rewards.mean())).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rollouts.append(tokens.tolist())
        losses.append(loss.item())
    return Run(rollouts, losses, bits(learner))


def by_full_copies(learner, actor):
    actor.load_state_dict(learner.state_dict())


def through(publisher, subscriber):
    def feed(learner, actor):
        version = publisher.publish(learner, dtype="bf16", block=False).result().version
        subscriber.wait(version, timeout=600)
        subscriber.sync(actor)

    return feed


def _log_likelihood(model, tokens):
    scores = model(tokens).logits[:, :-1].float().log_softmax(-1)
    return scores.gather(-1, tokens[:, 1:, None]).mean((1, 2))
