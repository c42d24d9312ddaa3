"""An agent that answers questions from an SQLite database. It knows nothing of training."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import openai

DATABASE = Path(__file__).resolve().parent / "data" / "shop.db"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "sql",
            "description": "Query orders(id, customer, product, city, month, price, weight).",
            "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
        },
    }
]
MAX_CALLS, MAX_ROWS, MAX_CHARACTERS, MAX_INSTRUCTIONS = 3, 3, 80, 1_000_000
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
# Episodes share it, since a new one would load the system's certificates each time.
HTTP = openai.DefaultHttpxClient()


def sql(query: str) -> str:
    """Return the first rows of a query that only reads, or an error for the model."""
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as database:
        # A read-only connection could still write other files, with ATTACH or VACUUM INTO.
        database.set_authorizer(lambda action, *_: 0 if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: True, MAX_INSTRUCTIONS)
        try:
            rows = database.execute(query).fetchmany(MAX_ROWS)
        except (sqlite3.Error, ValueError) as error:
            return f"Error: {error}"
    return "\n".join(", ".join(map(str, row)) for row in rows)[:MAX_CHARACTERS] or "No rows."


def run_tool(name: str, arguments: str) -> str:
    query = json.loads(arguments).get("query")
    if name != "sql" or not isinstance(query, str):
        return "Error: call sql with a query."
    return sql(query)


def solve(row: dict, base_url: str, api_key: str) -> str:
    """Return the model's answer to the row's question."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(MAX_CALLS):
        completion = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        messages.append(reply)
        for call in reply.tool_calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""
