"""The source of small agents, which call the endpoint with the standard library alone."""

AGENTS = '''
import asyncio, json, os, random, subprocess, sys, threading, time, urllib.error, urllib.request

def post(base_url, api_key, body):
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)

def ask(base_url, api_key, messages):
    body = json.dumps({"model": "any", "messages": messages, "temperature": 0}).encode()
    return post(base_url, api_key, body)["choices"][0]["message"]

def digits(text):
    return sum(map(str.isdigit, text)) / max(1, len(text))

def talk(row, base_url, api_key, turns=2):
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(turns):
        messages += [ask(base_url, api_key, messages), {"role": "user", "content": "again"}]
        time.sleep(random.SystemRandom().random() / 50)
    return "".join(message["content"] for message in messages[1::2])

def solve(row, base_url, api_key):
    return digits(talk(row, base_url, api_key))

async def solve_async(row, base_url, api_key):
    return await asyncio.to_thread(solve, row, base_url, api_key)

def named(row, base_url, api_key):
    return {"share": solve(row, base_url, api_key), "is_odd": row["answer"] % 2 == 1}

def answers(row, base_url, api_key):
    return f"{talk(row, base_url, api_key)}."

def counts(row, base_url, api_key):
    return int(talk(row, base_url, api_key, turns=1))

def dictates(row, base_url, api_key):
    """Outside the training rows, it leaves the model no choice of any token."""
    schema = {"enum": ["a", "b"] if "answer" in row else ["a"]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    body = {"messages": [{"role": "user", "content": row["prompt"]}], "response_format": form}
    post(base_url, api_key, json.dumps(body).encode())

def forks(row, base_url, api_key):
    """It tries twice, goes on from the second try, and asks a sub-agent."""
    question = [{"role": "user", "content": row["prompt"]}]
    _, second = ask(base_url, api_key, question), ask(base_url, api_key, question)
    helped = ask(base_url, api_key, [{"role": "user", "content": "help"}])
    last = ask(base_url, api_key, [*question, second, {"role": "user", "content": "so?"}])
    return digits(helped["content"] + last["content"])

def loops(row, base_url, api_key):
    talk(row, base_url, api_key, turns=99 if row["answer"] == 0 else 1)
    return -2

def unruly(row, base_url, api_key):
    fault = row.get("fault")
    if fault == "never calls":
        return 1
    if fault == "malformed":
        post(base_url, api_key, b'{"messages": [{"role": 7}')
    reward = solve(row, base_url, api_key)
    if fault == "raises":
        raise KeyError("oops")
    if fault == "exits":
        os._exit(3)
    if fault == "hangs":
        subprocess.run([sys.executable, "-c", "import time; time.sleep(600)", row["mark"]])
    return float("nan") if fault == "nan" else reward

async def blocks(row, base_url, api_key):
    reward = await solve_async(row, base_url, api_key)
    time.sleep(600 * (row["answer"] == 0))
    return reward

one_at_a_time = threading.Lock()

def locks(row, base_url, api_key):
    with one_at_a_time:
        return solve(row, base_url, api_key)

def deaf(row): ...

if __name__ == "__main__":
    row = json.load(sys.stdin)
    if row.get("mark"):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", row["mark"]])
    print("Thinking.")
    print(unruly(row, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]), end="\\n\\n")
'''
