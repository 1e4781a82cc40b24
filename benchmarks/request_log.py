"""Prints a made-up log of requests with a JSON schema, as a shop's help desk might send them. One line is one request.

python benchmarks/request_log.py COUNT [--skip N] > requests.jsonl

The requests always come in the same order and never repeat, so --skip gives others than an earlier log has.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random

PRODUCTS = [
    "kettle", "router", "desk lamp", "bicycle", "printer", "sofa", "tent", "blender", "guitar", "backpack", "camera",
    "lawn mower", "mattress", "wool coat", "coffee grinder", "telescope", "drill", "aquarium", "keyboard", "frying pan",
    "sewing machine", "treadmill", "stroller", "watch", "dishwasher", "kayak", "oil painting", "bookshelf", "drone",
    "pair of hiking boots",
]  # fmt: skip
QUESTIONS = [
    "How do I clean my {}?", "What should I look for when I buy a {}?", "How should I store a {} over the winter?",
    "My {} makes a strange noise. What could be wrong?", "How do I pack a {} for a move?",
    "Is a {} safe around small children?", "How can I make my {} last longer?", "Is a used {} worth buying?",
    "My {} got wet. What now?", "How do I get rid of an old {}?", "Would a {} make a good present?",
    "What mistakes do beginners make with a {}?",
]  # fmt: skip
OPENINGS = ["", "Hello! ", "Quick question. ", "I am new to this. ", "Good morning. ", "Sorry to bother you. "]
SCHEMA = {
    "type": "object",
    "properties": {
        "product": {"type": "string", "maxLength": 30},
        "topic": {"enum": ["care", "buying", "repair", "safety", "other"]},
        "advice": {"type": "string", "maxLength": 400},
        "needs_a_person": {"type": "boolean"},
    },
    "required": ["product", "topic", "advice", "needs_a_person"],
    "additionalProperties": False,
}  # fmt: skip


def request(message: str) -> dict[str, object]:
    return {
        "model": "help-desk",
        "messages": [
            {"role": "system", "content": "You advise a shop's customers. Answer in JSON."},
            {"role": "user", "content": message},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "advice", "schema": SCHEMA}},
        "temperature": 0,
        "max_tokens": 160,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--skip", type=int, default=0)
    args = parser.parse_args()
    parts = itertools.product(OPENINGS, QUESTIONS, PRODUCTS)
    messages = [opening + question.format(product) for opening, question, product in parts]
    if args.skip + args.count > len(messages):
        parser.error(f"there are only {len(messages)} different requests")
    random.Random(0).shuffle(messages)
    for message in messages[args.skip : args.skip + args.count]:
        print(json.dumps(request(message)))


if __name__ == "__main__":
    main()
