"""Writes the sidecar's JSON Schema and the options table. --check only compares them."""

import json
import re
import sys
from pathlib import Path

from tokenway_common.config.engine.options import EngineOptions
from tokenway_tools.cli.engine_flags import option_schemas

ROOT = Path(__file__).parent.parent
SCHEMA = ROOT / "deploy/engine-args.schema.json"
PAGE = ROOT / "docs/configuration.md"


def schema() -> str:
    whole = EngineOptions.model_json_schema()
    whole["properties"]["$schema"] = {"type": "string"}
    return json.dumps(whole, indent=2) + "\n"


def page() -> str:
    rows = ["| Option | Values | Meaning |", "|---|---|---|"]
    for name, option in option_schemas().items():
        values = ", ".join(map(str, option.get("enum", []))) or option.get("type", "object")
        default = option.get("default")
        if isinstance(default, str):
            values += f" (default: {default})"
        elif isinstance(default, int | float):
            values += f" (default: {json.dumps(default)})"
        rows.append(f"| `{name}` | {values} | {option['description']} |")
    table = "\n".join(["<!-- options -->", *rows, "<!-- end -->"])
    return re.sub("(?s)<!-- options -->.*<!-- end -->", lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    for path, text in ((SCHEMA, schema()), (PAGE, page())):
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is stale; run `make generate`")
