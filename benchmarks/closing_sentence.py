"""How well a reasoning model answers after its thinking is cut short.

    python benchmarks/closing_sentence.py URL
    python benchmarks/closing_sentence.py URL --questions tuning --phrases '\\nDone.\\n</think>'

The first asks chats with a budget and nothing else, so it measures the server's own phrase. With --phrases,
each is put after the same cut thoughts in a raw prompt, so one server can compare many. Choose among them on
the `tuning` questions, and report on the others.

An answer is clean if it has no role name or marker, ended if the model stopped within 200 tokens of answer,
and right if it ended and holds the expected word or number.
"""

import argparse
import asyncio
import re
from itertools import product

import httpx

ANSWER_TOKENS = 200
UNCLEAN = re.compile(r"</?think>|<\|im_|^\s*(assistant|user|system)\s*$", re.MULTILINE)
QUESTIONS = {
    "report": {
        "What is 17 times 3?": "51",
        "What is 144 divided by 12?": "12",
        "What is 256 plus 389?": "645",
        "What is 15% of 200?": "30",
        "What is the square root of 169?": "13",
        "What is 2 to the power of 10?": "1,?024",
        "How many minutes are there in three and a half hours?": "210",
        "A shirt costs $40 and is 25% off. What does it cost now?": "30",
        "What is the next prime number after 23?": "29",
        "If 3x + 5 = 26, what is x?": "7",
        "What is the capital of Australia?": "Canberra",
        "Which planet is closest to the Sun?": "Mercury",
        "What is the chemical symbol for gold?": "Au",
        "Who wrote Pride and Prejudice?": "Austen",
        "In which year did the Second World War end?": "1945",
        "How many sides does a hexagon have?": "6|six",
        "Which is the largest ocean?": "Pacific",
        "What day comes three days after Friday?": "Monday",
        "What is the past tense of the verb 'to swim'?": "swam",
        "What is the French word for 'apple'?": "pomme",
    },
    "tuning": {
        "What is 23 times 4?": "92",
        "What is 1000 minus 377?": "623",
        "What is 96 divided by 6?": "16",
        "What is 7 cubed?": "343",
        "What is 40% of 85?": "34",
        "How many seconds are there in a quarter of an hour?": "900",
        "A train travels 180 km in 2 hours. What is its speed in km/h?": "90",
        "What is the greatest common divisor of 42 and 70?": "14",
        "If 4y - 9 = 23, what is y?": "8",
        "What is the area of a triangle with base 10 and height 7?": "35",
        "What is the capital of Canada?": "Ottawa",
        "Which gas do plants take in for photosynthesis?": "carbon dioxide",
        "What is the chemical symbol for iron?": "Fe",
        "Who painted the Mona Lisa?": "Leonardo",
        "In which year did the Berlin Wall fall?": "1989",
        "How many legs does a spider have?": "8|eight",
        "Which is the highest mountain in Africa?": "Kilimanjaro",
        "Which month comes two months before January?": "November",
        "What is the plural of 'mouse'?": "mice",
        "What is the Spanish word for 'dog'?": "perro",
    },
}


async def post(http, path, **body):
    return (await http.post(path, json=body)).raise_for_status().json()


async def own_phrase(http, messages, budget, seed):
    """The answer, and whether it ended in time."""
    limits = {"thinking_token_budget": budget, "max_tokens": budget + 2 * ANSWER_TOKENS}
    reply = await post(http, "/v1/chat/completions", messages=messages, seed=seed, **limits)
    choice, usage = reply["choices"][0], reply["usage"]
    length = usage["completion_tokens"] - usage["completion_tokens_details"]["reasoning_tokens"]
    return choice["message"]["content"] or "", choice["finish_reason"] == "stop" and length <= ANSWER_TOKENS


async def given_phrase(http, messages, budget, seed, phrase):
    prompt = (await post(http, "/tokenize", messages=messages))["tokens"]
    reply = await post(
        http, "/v1/completions", prompt=prompt, seed=seed, max_tokens=budget + 1, return_token_ids=True
    )
    prompt += reply["choices"][0]["token_ids"]
    prompt += (await post(http, "/tokenize", prompt=phrase, add_special_tokens=False))["tokens"]
    reply = await post(http, "/v1/completions", prompt=prompt, seed=seed, max_tokens=ANSWER_TOKENS)
    return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"] == "stop"


async def score(http, questions, budget, seeds, phrase, show):
    async def ask(question, seed):
        turn = http, [{"role": "user", "content": question}], budget, seed
        answer, ended = await (own_phrase(*turn) if phrase is None else given_phrase(*turn, phrase))
        if show:
            print(f"  {question} {answer!r}")
        right = ended and re.search(rf"\b({questions[question]})\b", answer, re.IGNORECASE)
        return not UNCLEAN.search(answer), ended, bool(right)

    results = await asyncio.gather(*(ask(*pair) for pair in product(questions, range(seeds))))
    clean, ended, right = map(sum, zip(*results, strict=True))
    name = "the server's phrase" if phrase is None else repr(phrase)
    print(
        f"budget {budget:4}: of {len(results)}, {clean} clean, {ended} ended, {right} right  {name}",
        flush=True,
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--questions", choices=QUESTIONS, default="report")
    parser.add_argument("--budgets", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--phrases", type=lambda text: text.replace("\\n", "\n"), nargs="+", default=[None])
    parser.add_argument("--show", action="store_true", help="print every answer")
    arguments = parser.parse_args()
    async with httpx.AsyncClient(base_url=arguments.url, timeout=None, limits=httpx.Limits()) as http:
        for phrase, budget in product(arguments.phrases, arguments.budgets):
            await score(http, QUESTIONS[arguments.questions], budget, arguments.seeds, phrase, arguments.show)


if __name__ == "__main__":
    asyncio.run(main())
