"""Stands in for kubectl. It answers from cluster.json in the working directory, and remembers nothing."""

import json
import sys


def main():
    verb, *words = (word for word in sys.argv[1:] if not word.startswith("-"))
    if verb == "create":
        created = json.load(sys.stdin)
        created["metadata"] = {"name": "created", "uid": "33333333-0000"} | created["metadata"]
        print(json.dumps(created))
    elif verb == "get":
        kind, _, name = "/".join(words).partition("/")
        if name == "missing":
            sys.exit(f'Error from server (NotFound): {kind} "{name}" not found')
        with open("cluster.json") as file:
            found = json.load(file).get(kind.partition(".")[0])
        print(json.dumps(found if name else {"items": [found] if found else []}))


if __name__ == "__main__":
    main()
