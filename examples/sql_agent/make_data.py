"""Write the database, the demonstrations and the questions into data/."""

import json
import random
import sqlite3
from contextlib import closing
from typing import NamedTuple

from agent import DATABASE, TOOLS, sql

VALUES = {
    "customer": """Alice Anna Ben Carlos Clara Daniel David Emma Frank Grace Ivan Julia Laura Maria
        Nina Omar Paul Rosa Sam Tom""",
    "product": """bag bed bike book bottle camera candle carpet chair clock coat desk drum guitar
        hammer hat jacket kettle knife ladder lamp laptop mirror phone piano pillow printer radio
        shirt sofa tent watch""",
    "city": """Athens Berlin Boston Cairo Chicago Dallas Delhi Denver Dubai Dublin Geneva Houston
        Lima Lisbon London Madrid Miami Milan Moscow Mumbai Munich Oslo Paris Prague Rome Seattle
        Seoul Sydney Tokyo Toronto Vienna Warsaw""",
    "month": """January February March April May June July August September October November
        December""",
}
PHRASES = {"customer": "for {}", "product": "for a {}", "city": "in {}", "month": "in {}"}
# What a query selects, and how a demonstration and a question ask for it.
SUMMARIES = {
    "COUNT(*)": ("How many orders are there {}?", "How many orders are there {}?"),
    "MAX(price)": ("What is the highest price {}?", "What did the most expensive order {} cost?"),
    "MIN(price)": ("What is the lowest price {}?", "What did the cheapest order {} cost?"),
    "SUM(price)": ("What is the total price {}?", "What did all orders {} cost together?"),
    "MAX(weight)": ("What is the highest weight {}?", "How heavy was the heaviest order {}?"),
    "MIN(weight)": ("What is the lowest weight {}?", "How heavy was the lightest order {}?"),
    "SUM(weight)": ("What is the total weight {}?", "How heavy were all orders {} together?"),
}
NUMBERS = ["price", "weight"]
ORDERS = range(100, 700)
DEMONSTRATIONS = 60


class Case(NamedTuple):
    category: str
    literal: str
    everyday: str
    query: str


def write_database(chance):
    DATABASE.parent.mkdir(exist_ok=True)
    DATABASE.unlink(missing_ok=True)
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute(f"CREATE TABLE orders (id, {', '.join([*VALUES, *NUMBERS])})")
        for order in ORDERS:
            words = [chance.choice(values.split()) for values in VALUES.values()]
            numbers = [chance.randrange(10, 1000) for _ in NUMBERS]
            database.execute("INSERT INTO orders VALUES (?,?,?,?,?,?,?)", [order, *words, *numbers])


def cases(held_out, chance):
    """Every fourth order, customer, product, city and month is named only in held-out questions."""

    def part(values):
        return [value for index, value in enumerate(values) if (index % 4 == 0) == held_out]

    found = []
    for order in part(ORDERS)[::10]:
        column = chance.choice([*VALUES, *NUMBERS])
        text = f"What is the {column} of order {order}?"
        found.append(Case("lookup", text, text, f"SELECT {column} FROM orders WHERE id = {order}"))
    for column, values in VALUES.items():
        for value in part(values.split()):
            phrase = PHRASES[column].format(value)
            for selected, texts in SUMMARIES.items():
                query = f"SELECT {selected} FROM orders WHERE {column} = '{value}'"
                found.append(Case(selected, *(text.format(phrase) for text in texts), query))
    chance.shuffle(found)
    return found


def question(case):
    return {"question": case.everyday, "answer": sql(case.query), "category": case.category}


def demonstration(case):
    call = {"name": "sql", "arguments": json.dumps({"query": case.query})}
    messages = [
        {"role": "user", "content": case.literal},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": sql(case.query)},
        {"role": "assistant", "content": sql(case.query)},
    ]
    return {"messages": messages, "tools": TOOLS}


def main():
    chance = random.Random(0)
    write_database(chance)
    train, held_out = cases(False, chance), cases(True, chance)
    files = {
        "demonstrations": [demonstration(case) for case in train[:DEMONSTRATIONS]],
        "train": [question(case) for case in train],
        "held_out": [question(case) for case in held_out],
    }
    for name, rows in files.items():
        DATABASE.with_name(f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        print(f"data/{name}.jsonl has {len(rows)} rows.")


if __name__ == "__main__":
    main()
