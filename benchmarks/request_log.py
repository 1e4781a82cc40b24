"""Prints a made-up log of requests with a JSON schema, as a homework app might send them. One line is one request.

python benchmarks/request_log.py COUNT [--skip N] > requests.jsonl

The requests always come in the same order and never repeat, so --skip gives others than an earlier log has.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random

TOPICS = (
    """
volcanoes, photosynthesis, inflation, the Roman Empire, gravity, jazz, vaccines, democracy, earthquakes, the
internet, chess, antibiotics, black holes, the French Revolution, recycling, electricity, poetry, evolution,
insurance, the tides, calculus, bread, migration, solar panels, sleep, copyright, glaciers, the printing press,
opera, encryption, coral reefs, taxes, bridges, memory, the Silk Road, DNA, photography, deserts, probability, trade
unions, honey bees, the moon, yoga, databases, the Renaissance, magnets, rainforests, mortgages, grammar, steam
engines, viruses, maps, ballet, hurricanes, elections, fossils, batteries, philosophy, the Cold War, digestion,
satellites, pottery, whales, advertising, prime numbers, ancient Egypt, airplanes, friendship, wind power,
journalism, mushrooms, the stock market, telescopes, theatre, rivers, robots, the Olympic Games, cheese, human
rights, lightning, algorithms, the Vikings, exercise, architecture, plastics, the seasons, cinema, irrigation,
nuclear power, mythology
""".replace("\n", " ")
    .strip()
    .split(", ")
)
QUESTIONS = [
    "Explain {} to a child.", "Why should we learn about {}?", "Give a short history of {}.",
    "What do people get wrong about {}?", "Tell me a surprising fact about {}.", "How can I start to study {}?",
    "What is the future of {}?", "Give an everyday example of {}.", "Write the opening of an essay on {}.",
    "What are the main problems with {}?",
]  # fmt: skip
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string", "maxLength": 400},
        "subject": {"enum": ["science", "history", "society", "arts", "other"]},
        "is_difficult": {"type": "boolean"},
    },
    "required": ["answer", "subject", "is_difficult"],
    "additionalProperties": False,
}


def request(message: str) -> dict[str, object]:
    return {
        "model": "tutor",
        "messages": [
            {"role": "system", "content": "You are a tutor. Answer in JSON, in a few sentences."},
            {"role": "user", "content": message},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "lesson", "schema": SCHEMA}},
        "temperature": 0,
        "max_tokens": 160,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--skip", type=int, default=0)
    args = parser.parse_args()
    messages = [question.format(topic) for question, topic in itertools.product(QUESTIONS, TOPICS)]
    if args.skip + args.count > len(messages):
        parser.error(f"there are only {len(messages)} different requests")
    random.Random(0).shuffle(messages)
    for message in messages[args.skip : args.skip + args.count]:
        print(json.dumps(request(message)))


if __name__ == "__main__":
    main()
