"""The task that the policy learns: name the largest of three digits."""

import random
import re

ANSWER_TOKENS = 2


def question() -> str:
    return "max({}, {}, {}) =".format(*random.sample(range(10), 3))


def guess(question: str) -> str:
    """An answer of the right form, which is correct only by chance."""
    return f" {random.choice(_numbers(question))}."


def reward(question: str, answer: str) -> float:
    return float(_numbers(answer)[:1] == [max(_numbers(question))])


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall("-?[0-9]+", text)]
